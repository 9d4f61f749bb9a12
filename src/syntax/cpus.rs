//! CPU lists as the kernel and `taskset` write them: `0-3,8`.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::model::CpuId;

const MAX_CPU: u32 = 16_383;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(pub BTreeSet<CpuId>);

impl CpuList {
    pub fn contains(&self, cpu: CpuId) -> bool {
        self.0.contains(&cpu)
    }

    pub fn iter(&self) -> impl Iterator<Item = CpuId> {
        self.0.iter().copied()
    }

    /// Those that `limit` allows too. No limit allows all.
    #[must_use]
    pub fn within(&self, limit: Option<&Self>) -> Self {
        Self(
            self.iter()
                .filter(|cpu| limit.is_none_or(|limit| limit.contains(*cpu)))
                .collect(),
        )
    }
}

/// Reads `3` or `0-3`.
fn parse_range(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && last <= MAX_CPU => Ok(first..=last),
        _ => Err(format!(
            "{text:?} is not a CPU or a rising range of CPUs up to {MAX_CPU}, as in 0-3,8"
        )),
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split(',').map(str::trim);
        let mut ranges = parts
            .filter(|part| !part.is_empty())
            .map(parse_range)
            .collect::<Result<Vec<_>, _>>()?;
        // In order, each CPU is added once, however many long ranges overlap.
        ranges.sort_unstable_by_key(|range| *range.start());
        let mut cpus = BTreeSet::<CpuId>::new();
        for range in ranges {
            let first_new = cpus.last().map_or(0, |cpu| cpu.0 + 1);
            cpus.extend((first_new.max(*range.start())..=*range.end()).map(CpuId));
        }
        Ok(Self(cpus))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_and_overlaps_are_read() {
        let list: CpuList = "8, 0-2,1-3\n".parse().unwrap();
        assert_eq!(
            list.iter().map(|cpu| cpu.0).collect::<Vec<_>>(),
            [0, 1, 2, 3, 8]
        );
        for bad in ["3-1", "x", "0-99999999", "-1"] {
            assert!(bad.parse::<CpuList>().is_err(), "{bad}");
        }
    }

    #[test]
    fn what_parses_survives_a_round_trip() {
        for text in crate::syntax::jumbles(&["0", "1", "7", "-", ",", " "]).take(2000) {
            if let Ok(list) = text.parse::<CpuList>() {
                let spelt: Vec<_> = list.iter().map(|cpu| cpu.to_string()).collect();
                assert_eq!(spelt.join(",").parse(), Ok(list));
            }
        }
    }
}
