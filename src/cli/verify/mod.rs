//! `doctor --verify`: runs workloads with known answers through the real groups and sessions, and judges what they measure.

mod measure;
mod workload;

use std::io::{self, Write};

use serde::Serialize;

use crate::kernel::Node;
use crate::model::{Level, Problem, State, printable};
use measure::{Loads, count, loads, split_share};
pub use workload::Workload;
use workload::{HEAVY_TIMES, INSTRUCTIONS, PAGE_FAULTS, Work};

/// The levels beyond every cache.
const MEMORY: [Level; 2] = [Level::Dram, Level::Remote];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    /// The host lacks the source, or the agent may not use it.
    Skipped,
}

#[derive(Serialize)]
pub struct Check {
    source: &'static str,
    what: &'static str,
    expected: f64,
    /// By how much the measured figure may differ.
    tolerance: f64,
    measured: Option<f64>,
    pub verdict: Verdict,
    /// Why nothing was measured.
    reason: Option<String>,
}

struct Expectation {
    source: &'static str,
    what: &'static str,
    expected: f64,
    tolerance: f64,
}

const KNOWN_INSTRUCTIONS: Expectation = Expectation {
    source: "counting",
    what: "instructions of a known loop",
    expected: INSTRUCTIONS as f64,
    tolerance: 0.02 * INSTRUCTIONS as f64,
};
const KNOWN_FAULTS: Expectation = Expectation {
    source: "counting",
    what: "page faults of new pages",
    expected: PAGE_FAULTS as f64,
    tolerance: 0.02 * PAGE_FAULTS as f64,
};
const KNOWN_SPLIT: Expectation = Expectation {
    source: "cpu",
    what: "% of the samples in the heavier of two functions",
    expected: 100.0 * HEAVY_TIMES as f64 / (HEAVY_TIMES + 1) as f64,
    tolerance: 6.0,
};
const FAR_CHASE: Expectation = Expectation {
    source: "memory",
    what: "% of the latency from memory, in a chase past all caches",
    expected: 100.0,
    tolerance: 30.0,
};
/// IBS times no hit of the first cache, and PEBS samples none. So the measure is the other chase.
const NEAR_CHASE: Expectation = Expectation {
    source: "memory",
    what: "loads from memory in a chase within L1, as % of the other's",
    expected: 0.0,
    tolerance: 5.0,
};

impl Expectation {
    fn judge(&self, measured: Result<f64, Problem>) -> Check {
        let verdict = match &measured {
            Ok(figure) if (figure - self.expected).abs() <= self.tolerance => Verdict::Passed,
            Err(problem) if matches!(problem.state, State::Unsupported | State::Denied) => {
                Verdict::Skipped
            }
            Ok(_) | Err(_) => Verdict::Failed,
        };
        Check {
            source: self.source,
            what: self.what,
            expected: self.expected,
            tolerance: self.tolerance,
            verdict,
            reason: measured.as_ref().err().map(Problem::to_string),
            measured: measured.ok(),
        }
    }
}

fn check_memory(node: &Node) -> [Check; 2] {
    // The near chase comes first, so that a host without the source is spared the far one's memory.
    let both =
        loads(node, Work::NearChase).and_then(|near| Ok((near, loads(node, Work::FarChase)?)));
    let share = |part: u64, whole: u64, of: &str| match whole {
        0 => Err(Problem::new(
            State::Failed,
            format!("the chase past all caches had no {of}"),
            "report this as a bug",
        )),
        _ => Ok(100.0 * part as f64 / whole as f64),
    };
    let far = both
        .clone()
        .and_then(|(_, far)| share(far.cycles(&MEMORY), far.all_cycles(), "timed load"));
    let near = both.and_then(|(near, far): (Loads, Loads)| {
        share(
            near.samples(&MEMORY),
            far.samples(&MEMORY),
            "load from memory",
        )
    });
    [FAR_CHASE.judge(far), NEAR_CHASE.judge(near)]
}

pub fn run_checks(node: &Node) -> Vec<Check> {
    let mut checks = vec![
        KNOWN_INSTRUCTIONS.judge(count(node, "instructions:u", Work::Instructions)),
        KNOWN_FAULTS.judge(count(node, "page-faults", Work::PageFaults)),
        KNOWN_SPLIT.judge(split_share(node).map(|share| 100.0 * share)),
    ];
    checks.extend(check_memory(node));
    checks
}

pub fn write(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    writeln!(
        out,
        "{:<8} {:<9} {:>22} {:>12}  what",
        "verdict", "source", "expected", "measured"
    )?;
    for check in checks {
        let expected = format!("{} ± {}", check.expected, check.tolerance);
        let measured = check
            .measured
            .map_or("-".into(), |figure| format!("{figure:.1}"));
        let verdict = <&str>::from(check.verdict);
        writeln!(
            out,
            "{verdict:<8} {:<9} {expected:>22} {measured:>12}  {}",
            check.source, check.what
        )?;
        if let Some(reason) = &check.reason {
            writeln!(out, "{:8} {}", "", printable(reason))?;
        }
    }
    Ok(())
}
