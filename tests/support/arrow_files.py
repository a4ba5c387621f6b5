"""Writes Arrow IPC files."""


def write_arrow(path, table, rows=None, *, footer=False, **options):
    """Write a stream, or with `footer` the file format, in batches of that many `rows`."""
    import pyarrow as pa

    new = pa.ipc.new_file if footer else pa.ipc.new_stream
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path
