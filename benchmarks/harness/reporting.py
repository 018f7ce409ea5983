"""Print benchmark results as rows for the table in docs/measurements.md."""

ROW_PREFIX = "Figure: "


def format_ratio(ratio):
    """Format `ratio` as a multiplier, without decimals from 20 upwards."""
    return f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.2f}×"


def format_duration(seconds):
    """Format `seconds` with three significant digits, in milliseconds below one second."""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_mib(mib):
    """Format a size that is in MiB."""
    return f"{mib:,.0f} MiB"


def report_speedup(workload, seconds, peer_name, peer_seconds, min_speedup):
    """Print a row whose target is `peer_seconds / seconds >= min_speedup`."""
    speedup = peer_seconds / seconds
    times = f"{format_duration(seconds)} against {format_duration(peer_seconds)}"
    measurement = f"**{format_ratio(speedup)}** {peer_name}: {times}"
    print_row(workload, measurement, f"≥ {min_speedup:g}×", speedup >= min_speedup)


def report_ratio(workload, value, baseline_name, baseline, max_ratio, format_value=format_duration):
    """Print a row whose target is `value / baseline <= max_ratio`."""
    ratio = value / baseline
    measurement = f"**{format_ratio(ratio)}** {baseline_name}: {format_value(value)} against {format_value(baseline)}"
    print_row(workload, measurement, f"≤ {max_ratio:.2g}×", ratio <= max_ratio)


def report_limit(workload, value, limit, format_value=format_duration):
    """Print a row whose target is `value < limit`."""
    print_row(workload, f"**{format_value(value)}**", f"< {format_value(limit)}", value < limit)


def print_row(workload, measurement, target, is_met):
    """Print one row, with the prefix by which run.py recognises it."""
    print(f"{ROW_PREFIX}{workload} | {measurement} | {target} | {'met' if is_met else '**missed**'}", flush=True)
