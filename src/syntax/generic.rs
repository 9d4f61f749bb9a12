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
    &[], // dummy, which counts nothing
    &[], // bpf-output
    &["cgroup-switches"],
];
/// In the order of their ids, as are the operations.
const CACHES: [&str; 7] = [
    "l1-dcache",
    "l1-icache",
    "llc",
    "dtlb",
    "itlb",
    "branch",
    "node",
];
/// The names of an operation's accesses and of its misses.
const OPERATIONS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

pub struct GenericEvent {
    /// In lower case.
    pub name: String,
    pub attr_type: u32,
    pub config: u64,
}

impl GenericEvent {
    pub fn all() -> Vec<Self> {
        let mut events = Vec::new();
        for (attr_type, table) in [
            (PERF_TYPE_HARDWARE, HARDWARE),
            (PERF_TYPE_SOFTWARE, SOFTWARE),
        ] {
            for (config, names) in (0..).zip(table) {
                for name in *names {
                    events.push(Self {
                        name: (*name).to_owned(),
                        attr_type,
                        config,
                    });
                }
            }
        }
        for (cache_id, cache) in (0_u64..).zip(CACHES) {
            for (operation_id, names) in (0_u64..).zip(OPERATIONS) {
                for (result_id, name) in (0_u64..).zip(names) {
                    events.push(Self {
                        name: format!("{cache}-{name}"),
                        attr_type: PERF_TYPE_HW_CACHE,
                        config: cache_id | operation_id << 8 | result_id << 16,
                    });
                }
            }
        }
        events
    }
}
