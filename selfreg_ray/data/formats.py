"""Which files are images."""

from PIL import Image

# Pillow knows these by name, but cannot read them, or would start another program to do so.
_NOT_READ = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
IMAGE_SUFFIXES = tuple(
    suffix for suffix, name in Image.registered_extensions().items() if name not in _NOT_READ
)
FORMATS = [name for name in Image.ID if name not in _NOT_READ]
# Pictures that a user would expect to count, and that must first be converted.
_OTHER_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".svg", ".exr", ".hdr", ".nii", ".nii.gz")
_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2")
UNREADABLE = "in a format that cannot be read"


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_unreadable_image(path: str) -> bool:
    return path.lower().endswith(_OTHER_SUFFIXES + _RAW_SUFFIXES)
