"""The settings of the stage that checks a model's secrets, health and robustness."""

from parapo.stage_settings.auditing import ProbeSettings


class CheckSettings(ProbeSettings):
    """Rule `check_model`."""

    stress: bool
    """Whether to also probe with a long prefix, with sampling, and with the weights rounded to 4 bits."""
