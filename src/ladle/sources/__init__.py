"""Reads samples by id. Nothing here knows about steps.

Start with `reader.py`, which defines the interface that every source implements.

Terms:
    gather: to read a whole batch column by column, with no Python work for each sample.
    block: consecutive samples that can only be decoded together, such as a Parquet row group.
    window: a shuffle window, the blocks whose samples `shuffle=True` mixes at one time. Only in
        `windows/` does the word mean a sliding window over a series.
    hint: an `Upcoming`, which tells a reader the ids that it will probably be asked for next.
    column type: the dtype and shape in which one row of a column is read.
    form: the container that a column takes in a batch, such as one array or a list.
    survey: a scan of a column's values for missing values and the lengths of lists.
    decides ids: said of a value that affects the shuffled order. It must never change, or a seed
        would give other ids and saved states would resume wrongly.
"""
