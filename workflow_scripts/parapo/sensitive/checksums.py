"""The national id formats that python-stdnum validates."""

from stdnum import get_cc_module

NATIONAL_ID_PATTERNS = {
    ("be", "nn"): r"\d\d\.\d\d\.\d\d-\d{3}\.\d\d",
    ("br", "cpf"): r"\d{3}\.\d{3}\.\d{3}-\d\d",
    ("ca", "sin"): r"\d{3}-\d{3}-\d{3}",
    ("ch", "ssn"): r"756\.\d{4}\.\d{4}\.\d\d",
    ("cl", "rut"): r"\d\d?\.\d{3}\.\d{3}-[\dK]",
    ("cn", "ric"): r"\d{17}[\dX]",
    ("es", "dni"): r"\d{8}-?[A-Z]",
    ("es", "nie"): r"[XYZ]-?\d{7}-?[A-Z]",
    ("fi", "hetu"): r"\d{6}[-+A]\d{3}[\dA-Y]",
    ("fr", "nir"): r"[12] ?\d\d ?\d\d ?\d[\dAB] ?\d{3} ?\d{3} ?\d\d",
    ("in", "aadhaar"): r"[2-9]\d{3} \d{4} \d{4}",
    ("in", "pan"): r"[A-Z]{5}\d{4}[A-Z]",
    ("it", "codicefiscale"): r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]",
    ("kr", "rrn"): r"\d{6}-\d{7}",
    ("mx", "curp"): r"[A-Z]{4}\d{6}[HM][A-Z]{5}[\dA-Z]\d",
    ("se", "personnummer"): r"(?:19|20)?\d{6}[-+]\d{4}",
}
"""By country and python-stdnum module, the printed forms that are distinctive enough to detect without a label."""


def is_valid_national_id(value: str, scheme: tuple[str, str]) -> bool:
    """Return whether `value` has the structure and checksum of `scheme`, a key of `NATIONAL_ID_PATTERNS`."""
    module = get_cc_module(*scheme)
    return module is not None and bool(module.is_valid(value))
