"""Time series: waves with a trend, of which a few steps were not observed."""

from functools import partial

import torch

from shardparity.inputs.batch import Arguments, Form, Request


def forms(request: Request) -> list[Form]:
    return [partial(_series, has_channels=each) for each in (True, False)] if request.takes("past_values") else []


def _series(request: Request, has_channels: bool) -> Arguments:
    rows, future = request.rows, request.setting("prediction_length", "horizon_length", default=0)
    past = request.setting("context_length") + max(request.setting("lags_sequence", default=[0]))
    channels = request.setting("num_input_channels", "input_size", default=1)
    steps = torch.arange(past + future)[:, None]
    pace, trend = request.normal("pace", 2, rows, 1, channels)
    values = (steps * pace).sin() + trend * steps / past + 0.3 * request.normal("series", rows, past + future, channels)
    values = values if has_channels else values[..., 0]
    times = request.normal("times", rows, past + future, request.setting("num_time_features", default=0))
    return {
        "past_values": values[:, :past].contiguous(),
        "past_observed_mask": (request.integers("observed", 0, 8, *values[:, :past].shape) > 0).float(),
        "past_values_padding": torch.zeros(rows, past, dtype=torch.long),
        "past_time_features": times[:, :past].contiguous(),
        "future_values": values[:, past:].contiguous(),
        "future_time_features": times[:, past:].contiguous(),
        "future_observed_mask": torch.ones_like(values[:, past:]),
        "freq": request.integers("frequencies", 0, 3, rows, 1),
    }
