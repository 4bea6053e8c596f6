"""Copy a built-in dataset from `data_dir` or download it, and verify its checksums."""

import hashlib
import io
import json
import zipfile
from pathlib import Path, PurePosixPath

from parapo.artifacts import files
from parapo.errors import UserError
from parapo.sources.catalog import DOWNLOAD_DIRECTORY, Archive, RemoteFile, get_dataset


def download_dataset(name: str, data_dir: Path | None) -> None:
    """Put the built-in dataset `name` in `DOWNLOAD_DIRECTORY` unless it is there, preferring a copy in `data_dir`."""
    dataset = get_dataset(name)
    with files.create_lock(DOWNLOAD_DIRECTORY / f"{dataset.directory or 'packages'}.lock"):
        for file in dataset.files:
            _fetch_file(file, dataset.directory, data_dir)
        if dataset.archive:
            _fetch_archive(dataset.archive, dataset.directory, data_dir)


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_members(members: dict[str, bytes]) -> str:
    """Return one SHA-256 digest of the names and contents of `members`, independent of their order."""
    return _hash_bytes(json.dumps(sorted((name, _hash_bytes(data)) for name, data in members.items())).encode())


def _describe_remedy(relative_paths: str) -> str:
    return f"Set `data_dir` to a directory that holds the published {relative_paths}."


def _download_bytes(url: str, relative_paths: str) -> bytes:
    """Return the body at `url`. An error names `relative_paths` as the files to supply in a `data_dir`."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    session = requests.Session()
    session.mount("https://", HTTPAdapter(max_retries=Retry(3, backoff_factor=1, status_forcelist=(502, 503))))
    try:
        response = session.get(url, timeout=60)
        response.raise_for_status()
    except requests.RequestException as error:
        raise UserError(
            f"Cannot download {url} ({type(error).__name__}). If this machine has no internet access, "
            f"set `data_dir` to a directory that holds {relative_paths}."
        ) from None
    return response.content


def _write_bytes(path: Path, data: bytes) -> None:
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def _fetch_file(file: RemoteFile, directory: str, data_dir: Path | None) -> None:
    """Copy `file` from `data_dir` or download it to `directory`, unless a copy with its digest is already there.

    Raises `UserError` if the data does not have the published digest.
    """
    relative_path = f"{directory}/{file.name}"
    path = DOWNLOAD_DIRECTORY / directory / file.name
    if path.is_file() and files.hash_file(path) == file.sha256:
        return
    remedy = _describe_remedy(relative_path)
    if data_dir and (local_copy := data_dir / directory / file.name).is_file():
        origin = str(local_copy)
        data = local_copy.read_bytes()
    else:
        origin = file.url
        try:
            data = file.convert(_download_bytes(file.url, relative_path))
        except zipfile.BadZipFile as error:
            raise UserError(f"{file.url} is not the published archive: {error}. {remedy}") from None
    if (digest := _hash_bytes(data)) != file.sha256:
        raise UserError(f"{origin} is not the published file: its SHA-256 is {digest}, not {file.sha256}. {remedy}")
    _write_bytes(path, data)


def _fetch_archive(archive: Archive, directory: str, data_dir: Path | None) -> None:
    """Copy the archive's members from `data_dir` or download them to `directory`, unless they are already there.

    Raises `UserError` if the members do not have the published digest.
    """

    def read_members(root: Path) -> dict[str, bytes]:
        """Return the contents of the archive's files under `root`, by relative path."""
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in archive.list_files(root)}

    output_directory = DOWNLOAD_DIRECTORY / directory
    if _hash_members(read_members(output_directory)) == archive.sha256:
        return
    relative_paths = " and ".join(f"{directory}/{pattern}" for pattern in archive.patterns)
    remedy = _describe_remedy(relative_paths)
    origin = f"{relative_paths} in {data_dir}"
    members = read_members(data_dir / directory) if data_dir else {}
    if not members:
        origin = archive.url
        try:
            members = _extract_members(archive, _download_bytes(archive.url, relative_paths))
        except zipfile.BadZipFile as error:
            raise UserError(f"{archive.url} is not the published archive: {error}. {remedy}") from None
    if _hash_members(members) != archive.sha256:
        raise UserError(f"The files of {origin} are not the published ones: one is missing, added or changed. {remedy}")
    for stale_path in archive.list_files(output_directory):
        stale_path.unlink()
    for name, data in members.items():
        _write_bytes(output_directory / name, data)


def _extract_members(archive: Archive, data: bytes) -> dict[str, bytes]:
    """Return the content of each ZIP member that matches a pattern, keyed by the matching end of its path."""
    with zipfile.ZipFile(io.BytesIO(data)) as zip_file:
        return {
            "/".join(path.parts[-len(PurePosixPath(pattern).parts) :]): zip_file.read(member)
            for member in zip_file.infolist()
            for path in [PurePosixPath(member.filename)]
            for pattern in archive.patterns
            if path.match(pattern) and archive.is_included(path.name) and not member.is_dir()
        }
