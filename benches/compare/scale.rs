//! How time and memory grow at ten times the work.

use crate::counting::steady_usage;
use crate::sampling::{SpeRecording, one_run};
use crate::scrape::{counting_config, scrape_cost};
use crate::support::*;
use crate::{at_most, in_turns, meter, populate, show, visit_all};

pub struct Cost {
    /// In any unit, since only its growth is judged.
    pub cpu: f64,
    pub mebibytes: f64,
}

impl Cost {
    fn shown(self, work: &str, cpu_unit: &str) -> Self {
        let unit = format!("{cpu_unit}, {:.1} MiB", self.mebibytes);
        show(work, self.cpu, &unit);
        self
    }
}

/// The second is of ten times the work.
pub fn show_growth([small, large]: [Cost; 2]) {
    at_most("growth of CPU", large.cpu / small.cpu, "times", 10.0);
    let memory = large.mebibytes / small.mebibytes;
    at_most("growth of memory", memory, "times", 10.0);
}

fn read_cgroups() {
    let mut descriptors = Vec::new();
    show_growth([1000, 10_000].map(|count| {
        let top = Cgroup::new();
        populate(&top, count);
        let usage = steady_usage(&top);
        descriptors.push(usage.descriptors);
        let cost = Cost {
            cpu: usage.percent_of_core,
            mebibytes: usage.peak_mebibytes,
        };
        cost.shown(&format!("{count} cgroups"), "% of a core")
    }));
    let growth = descriptors[1] / descriptors[0];
    at_most("growth of descriptors", growth, "times", 1.0);
}

/// The agent lists at most about 15,000 cgroups, so the groups double too.
fn scrape_series() {
    show_growth([(2500, 1), (12_500, 2)].map(|(cgroups, groups)| {
        let top = Cgroup::new();
        populate(&top, cgroups);
        let agent = Agent::start(&format!("{}sessions: []", counting_config(&top, groups)));
        visit_all(&top);
        let meter = meter(&agent.process);
        let series = agent.fresh().0.len();
        let [cpu] = in_turns(3, [&|| scrape_cost(&agent, &meter, "gzip")]);
        let mebibytes = agent.process.mebibytes("VmHWM");
        Cost { cpu, mebibytes }.shown(&format!("a scrape of {series} series"), "ms of CPU")
    }));
}

fn replay_spe() {
    show_growth([4, 40].map(|millions| {
        let recording = SpeRecording::new(millions * 1_000_000);
        let [cpu] = in_turns(5, [&|| recording.replay_seconds()]);
        let mebibytes = recording.replay_mebibytes();
        Cost { cpu, mebibytes }.shown(&format!("{millions} million SPE records"), "s of CPU")
    }));
}

/// No two of the workload's stacks are alike, so each sample adds one.
fn sample_stacks(session: &str) {
    let _busy = [(); 2].map(|()| Process::start(&[&greedy(), "return-addresses", "600"]));
    show_growth([5, 50].map(|seconds| {
        let keys = format!("event: cpu-clock, stacks: true, {session}");
        let (cpu, _, agent) = one_run(&keys, || pause(1000 * seconds));
        let mebibytes = agent.process.mebibytes("VmHWM");
        Cost { cpu, mebibytes }.shown(&format!("{seconds} s with {session}"), "s of CPU")
    }));
}

pub fn scale() {
    read_cgroups();
    scrape_series();
    replay_spe();
    sample_stacks("frequency: 9999, unwind: frame-pointers");
    sample_stacks("frequency: 999, unwind: auto");
}
