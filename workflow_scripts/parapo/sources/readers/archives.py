"""Read ZIP and tar archives, and open the ZIP containers of document formats."""

import io
import tarfile
import zipfile

from parapo.sources.readers import limits, streams
from parapo.sources.readers.entries import EmbeddedFile, InputFile, ReaderOutput, Unread

ZIP_SIGNATURE = b"PK\x03\x04"


def open_container(source: InputFile, data: bytes) -> zipfile.ZipFile:
    """Open `data`, a document in a ZIP container. Raises `UserError` if its decompressed size is over the limit."""
    container = zipfile.ZipFile(io.BytesIO(data))
    members = container.infolist()
    limits.check_file_size(source.name, sum(member.file_size for member in members))
    for member in members:
        if member.filename.endswith(".xml") and not member.filename.startswith("xl/"):
            limits.check_document_size(f"{source.name}/{member.filename}", member.file_size)
        # Converters trust the stream, not the declared size. zipfile raises an error if the two differ.
        with container.open(member) as stream:
            for _ in streams.read_blocks(stream):
                pass
    return container


def read_zip(source: InputFile) -> ReaderOutput:
    """Yield each file in a ZIP archive."""
    is_compressed = streams.is_compressed(source.path)
    with zipfile.ZipFile(io.BytesIO(streams.read_file_bytes(source)) if is_compressed else source.path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                limits.check_file_size(f"{source.name}/{member.filename}", member.file_size)
                with archive.open(member) as stream:
                    yield EmbeddedFile(member.filename, stream)


def read_tar(source: InputFile) -> ReaderOutput:
    """Yield each file in a tar archive."""
    with streams.open_decompressed(source.path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            # pandas gives the only member the name of the archive, as in data.csv.tar.gz.
            name = name.partition(".tar")[0] if name == source.path.name else name
            if member.isfile() and (stream := archive.extractfile(member)):
                limits.check_file_size(f"{source.name}/{name}", member.size)
                yield EmbeddedFile(name, stream)
            elif not member.isdir():
                yield Unread(name, "link or special file", may_hold_text=False)
