"""AlpacaEval 2's instructions and reference answers. `assessors.answers` scores the outputs."""

from collections import defaultdict
from collections.abc import Sequence

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError
from parapo.evaluation.protocols import Item
from parapo.evaluation.protocols.reading import partition_files
from parapo.sources.documents import SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection

_CALIBRATION_FILE = "df_gamed.csv"


def read_instructions(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected instructions. With the calibration file, `detail` has the data for length control."""
    calibration_files, data_files = partition_files(source_files, lambda name: name == _CALIBRATION_FILE)
    items = [
        Item(id=record.id, prompt=record.get_field("instruction"), reference=record.get_field("output"))
        for record in read_records(data_files, "instruction")
    ]
    if calibration_files:
        details = _read_calibration(calibration_files)
        if details.keys() != set(range(len(items))):
            raise UserError(
                f"{_CALIBRATION_FILE} is for {len(details)} instructions, and there are {len(items)}. "
                "Use the matching instructions, or remove the file from `data`."
            )
        for index, item in enumerate(items):
            item["detail"] = details[index]
    return selection.sample_items(items)


def _read_calibration(source_files: Sequence[SourceFile]) -> dict[int, JsonObject]:
    """Return, by instruction index, its `difficulty` and the verdicts on answers of manipulated length (`gamed`)."""
    details: dict[int, JsonObject] = defaultdict(lambda: {"gamed": []})
    for record in read_records(source_files, "instruction_difficulty"):
        try:
            detail = details[int(float(record.get_field("index")))]
            detail.setdefault("difficulty", float(record.get_field("instruction_difficulty")))
            if preference := record.get_field("preference"):
                is_baseline = record.get_field("not_gamed_baseline").lower() in ("true", "1", "1.0")
                detail["gamed"].append([float(preference), float(record.get_field("std_delta_len")), is_baseline])
        except ValueError as error:
            raise record.build_error(str(error)) from None
    return details
