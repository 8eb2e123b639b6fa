"""Folders on a disk or in S3, and fingerprints of what they hold."""

from workers.storage.folder import PARTIAL, Folder, exists, files_under, info, is_folder, is_remote, opened
from workers.storage.hashing import digest, file_digest, folder_digest, hashed

__all__ = [
    "PARTIAL",
    "Folder",
    "digest",
    "exists",
    "file_digest",
    "files_under",
    "folder_digest",
    "hashed",
    "info",
    "is_folder",
    "is_remote",
    "opened",
]
