//! The event names that perf knows on every machine.

use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_SOFTWARE};

/// In the order of their `config` values, with aliases after the name.
const HARDWARE: &[&[&str]] = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE: &[&[&str]] = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &[],
    &[],
    &["cgroup-switches"],
];
const CACHES: [&str; 7] = [
    "l1-dcache",
    "l1-icache",
    "llc",
    "dtlb",
    "itlb",
    "branch",
    "node",
];
const OPERATIONS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

/// Every generic name in lower case, with its attr type and config.
pub fn generic_events() -> impl Iterator<Item = (String, u32, u64)> {
    let table = |pmu, rows: &'static [&[&str]]| {
        (0..).zip(rows).flat_map(move |(config, names)| {
            names
                .iter()
                .map(move |name| ((*name).to_owned(), pmu, config))
        })
    };
    let caches = (0u64..).zip(CACHES).flat_map(|(id, cache)| {
        (0..).zip(OPERATIONS).flat_map(move |(op, names)| {
            let event = move |(miss, name)| {
                (
                    format!("{cache}-{name}"),
                    PERF_TYPE_HW_CACHE,
                    id | op << 8 | miss << 16,
                )
            };
            (0u64..).zip(names).map(event)
        })
    });
    table(PERF_TYPE_HARDWARE, HARDWARE)
        .chain(table(PERF_TYPE_SOFTWARE, SOFTWARE))
        .chain(caches)
}
