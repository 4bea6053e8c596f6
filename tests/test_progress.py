"""The progress that the engine reports inside one chunk."""

import re

import torch
from parapo.artifacts import progress
from parapo.config.generation import GenerationParams
from parapo.decoding.engine import Request
from parapo.decoding.transformers_engine import TransformersEngine, load_encoder_model


def test_engine_calls_report_the_time_left_and_finish_despite_early_stops(prompt_encoder):
    engine = TransformersEngine(load_encoder_model(prompt_encoder, torch.float32), prompt_encoder.stop_ids, None)
    statuses = []

    def record_status(_):
        statuses.append(progress._Heartbeat.current.step.format_status())
        return True

    with progress.emit_heartbeat():
        engine.generate(
            [Request([5, 6], 20, should_stop=record_status), Request([7], 6)], GenerationParams(eos="ignore")
        )
        assert progress._Heartbeat.current.step.is_finished
        engine.score_targets([([5], [6, 7])])
        assert progress._Heartbeat.current.step.is_finished
    assert re.fullmatch(r"generating 2 outputs, up to \d+ s left in this step", statuses[0])
