//! Profiles as folded stacks, one line for each: `main;parse;read 12`.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Profile, printable};

/// The number is the samples of a `cpu` session, and else the session's weight. Several sessions each get a root frame.
pub fn encode(profiles: &[Arc<Profile>], cgroup: &str) -> String {
    let mut stacks = BTreeMap::<String, u64>::new();
    for profile in profiles {
        let by_samples = matches!(profile.weight.0, "cpu" | "cycles" | "events");
        for row in profile.rows_of(cgroup) {
            let root = (profiles.len() > 1).then_some(&profile.session);
            let names = root.into_iter().chain(
                row.stack
                    .iter()
                    .rev()
                    .map(|frame| &profile.function(*frame).name),
            );
            let total = stacks
                .entry(
                    names
                        .map(|name| printable(name).replace(';', ":"))
                        .collect::<Vec<_>>()
                        .join(";"),
                )
                .or_default();
            *total = total.saturating_add(if by_samples { row.samples } else { row.weight });
        }
    }
    stacks
        .iter()
        .filter(|(_, weight)| **weight > 0)
        .map(|(stack, weight)| format!("{stack} {weight}\n"))
        .collect()
}
