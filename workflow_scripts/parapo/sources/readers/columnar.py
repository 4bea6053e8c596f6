"""Read Parquet, Arrow and ORC files."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from parapo.sources.readers import limits, streams
from parapo.sources.readers.entries import InputFile, ReaderOutput, Row

_BATCH_ROW_COUNT = 64
ARROW_FILE_SIGNATURE = b"ARROW1"


def _open_seekable(source: InputFile) -> pa.NativeFile:
    """Open `source` for random access, decompressing it into memory if it is compressed."""
    if streams.is_compressed(source.path):
        return pa.BufferReader(streams.read_file_bytes(source))
    return pa.OSFile(str(source.path))


def _read_batches(source: InputFile, batches: Iterable[pa.RecordBatch]) -> ReaderOutput:
    """Yield the rows of `batches`, numbered from 1. Raises `UserError` if they exceed the row size limit."""
    row_count = 0
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROW_COUNT):
            rows = batch.slice(start, _BATCH_ROW_COUNT)
            limits.check_row_size(source.name, f"a row after row {row_count:,}", rows.nbytes // _BATCH_ROW_COUNT)
            for fields in rows.to_pylist():
                row_count += 1
                yield Row(row_count, fields)


def read_parquet(source: InputFile) -> ReaderOutput:
    """Yield the rows of a Parquet file. Its metadata gives the mean row size before a row group is decompressed."""
    with _open_seekable(source) as stream, pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            mean_row_bytes = group.total_byte_size // max(group.num_rows, 1)
            limits.check_row_size(source.name, f"a row of row group {index + 1:,}", mean_row_bytes)
        yield from _read_batches(source, file.iter_batches(batch_size=_BATCH_ROW_COUNT))


def read_arrow(source: InputFile) -> ReaderOutput:
    """Yield the rows of an Arrow stream, which `datasets` writes, or of an Arrow file, which is also called Feather."""
    with _open_seekable(source) as stream:
        if stream.read_at(len(ARROW_FILE_SIGNATURE), 0) == ARROW_FILE_SIGNATURE:
            file = pa.ipc.open_file(stream)
            yield from _read_batches(source, map(file.get_batch, range(file.num_record_batches)))
        else:
            stream.seek(0)
            yield from _read_batches(source, pa.ipc.open_stream(stream))


def read_orc(source: InputFile) -> ReaderOutput:
    """Yield the rows of an ORC file."""
    from pyarrow import orc

    with _open_seekable(source) as stream:
        file = orc.ORCFile(stream)
        yield from _read_batches(source, map(file.read_stripe, range(file.nstripes)))
