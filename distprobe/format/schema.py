"""The columns of a run's Parquet files. They only ever gain nullable columns."""

from typing import Any

import pyarrow as pa

_SHAPE = pa.list_(pa.int64())
_COUNTS = pa.list_(pa.int64())

STATISTICS = pa.schema(
    [
        *((name, pa.int64()) for name in ("numel", "n_nan", "n_inf", "n_zero", "n_neg")),
        *((name, pa.float64()) for name in ("min", "max", "abs_max", "mean", "abs_mean")),
        *((name, pa.float64()) for name in ("std", "rms", "l2")),
        ("hist_exp", pa.list_(pa.int16())),
        ("hist_count", _COUNTS),
        ("bounds", pa.list_(pa.float64())),
        ("bound_counts", _COUNTS),
        ("fingerprint", pa.string()),
        ("sketch", pa.list_(pa.float32())),
    ]
)

# The columns that only the rows of the timing probe fill.
TIMING = pa.schema(
    [
        *((f"{name}_seconds", pa.float64()) for name in ("step", "data", "loader", "forward")),
        *((f"{name}_seconds", pa.float64()) for name in ("backward", "optimizer", "evaluation")),
        *((f"{name}_seconds", pa.float64()) for name in ("wait", "cpu_wait")),
        *((name, pa.int64()) for name in ("samples", "tokens", "host_bytes", "host_free_bytes")),
        *((name, pa.int64()) for name in ("device_bytes", "device_peak_bytes")),
        ("device_total_bytes", pa.int64()),
        ("live_losses", pa.int32()),
        *((name, pa.string()) for name in ("sampled_phase", "sampled_line")),
    ]
)

SHARDS = pa.schema(
    [
        ("attempt", pa.int32()),
        ("step", pa.int64()),
        ("rank", pa.int32()),
        ("host", pa.string()),
        ("time", pa.timestamp("us", tz="UTC")),
        ("kind", pa.string()),
        ("name", pa.string()),
        ("slot", pa.string()),
        ("call", pa.int32()),
        ("seq", pa.int64()),
        ("module_type", pa.string()),
        ("dtype", pa.string()),
        ("compute_dtype", pa.string()),
        ("shape", _SHAPE),
        ("global_shape", _SHAPE),
        ("layout", pa.string()),
        *((name, pa.int32()) for name in ("shard", "n_shards", "n_replicas", "first_rank")),
        ("dp_rank", pa.int32()),
        ("dp_size", pa.int32()),
        ("reduce_scale", pa.float64()),
        *STATISTICS,
        ("loss_scale", pa.float64()),
        ("lr", pa.float64()),
        ("eps", pa.float64()),
        ("md5", pa.string()),
        ("error_ratio", pa.float64()),
        ("worst_index", _SHAPE),
        ("saved_from", pa.string()),
        ("saved_copy", pa.bool_()),
        ("saved_files", pa.list_(pa.string())),
        ("weights_step", pa.int64()),
        ("earlier_steps", pa.list_(pa.int64())),
        ("earlier_fingerprints", pa.list_(pa.string())),
        *TIMING,
        ("detail", pa.string()),
        ("micro_batch", pa.int32()),
        ("sample_losses", pa.list_(pa.float32())),
        ("sample_labels", pa.list_(pa.int32())),
        ("sample_indices", pa.list_(pa.int64())),
    ]
)

SUMMARY_KEY = ("attempt", "step", "kind", "name", "slot", "first_rank")
_CARRIED = (
    *("seq", "module_type", "dtype", "compute_dtype", "global_shape", "layout", "dp_size"),
    *("loss_scale", "lr", "eps"),
)
SUMMARY = pa.schema(
    [
        *(SHARDS.field(name) for name in (*SUMMARY_KEY, *_CARRIED)),
        *STATISTICS,
        ("n_ranks", pa.int32()),
        ("n_calls", pa.int32()),
        ("complete", pa.bool_()),
        ("replicas_agree", pa.bool_()),
        ("odd_ranks", pa.list_(pa.int32())),
        ("rank_rms_min", pa.float64()),
        ("rank_rms_max", pa.float64()),
        ("worst_rank", pa.int32()),
    ]
)


CHECKPOINTS = pa.schema(
    [
        ("checkpoint", pa.string()),
        ("attempt", pa.int32()),
        ("step", pa.int64()),
        *((name, pa.string()) for name in ("file", "file_sha256", "tensor", "dtype")),
        ("shape", _SHAPE),
        *(STATISTICS.field(name) for name in ("n_nan", "n_inf", "l2", "fingerprint")),
        ("matches_live", pa.bool_()),
        ("unmatched", pa.string()),
        ("is_weight", pa.bool_()),
        *((name, pa.string()) for name in ("live_name", "model")),
        ("weights_step", pa.int64()),
        ("saved_as", pa.list_(pa.string())),
        ("checked_at", pa.timestamp("us", tz="UTC")),
    ]
)


def parquet_options(schema: pa.Schema) -> dict[str, Any]:
    """Parquet options for shards and the summary.

    Numbers seldom repeat, so their columns get no dictionary encoding.
    """
    texts = [field.name for field in schema if field.type == pa.string()]
    return {
        "compression": "zstd",
        "use_dictionary": [name for name in texts if name != "fingerprint"],
        "write_statistics": [field.name for field in schema if not pa.types.is_list(field.type)],
    }
