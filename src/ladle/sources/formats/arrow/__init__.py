"""The reader of Arrow IPC files, in the stream format and in the file format (Feather)."""
