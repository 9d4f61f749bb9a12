//! Made-up runs through a session's series, on a made-up clock.

mod cpu_seconds;
mod limits;
mod measures;
mod selection;
mod window;

use std::sync::Arc;
use std::time::Duration;

use super::{Now, SessionSeries};
use crate::config::Config;
use crate::host::Tree;
use crate::identity::Directory;
use crate::model::*;

/// A session whose config selects the cgroups at the top of the hierarchy, unless the test says otherwise.
struct Session {
    series: SessionSeries,
    config: Arc<Config>,
    now: Now,
}

fn parse(cgroups: &str, session: &str, rest: &str) -> Arc<Config> {
    let text = format!(
        "cgroups: {{include: '/*', {cgroups}}}\nsessions: [{{name: s, {session}}}]\n{rest}"
    );
    Arc::new(Config::parse(&text).unwrap())
}

impl Session {
    fn new(settings: &str) -> Self {
        Self::of(parse("", settings, ""))
    }

    fn of(config: Arc<Config>) -> Self {
        let directory = Arc::new(Directory::new(Arc::new(Tree::of_recording())));
        let now = Now::read();
        let settings = config.sessions().next().unwrap();
        let series = SessionSeries::new("s", directory, settings, config.clone(), now);
        Self {
            series,
            config,
            now,
        }
    }

    fn reload(&mut self, config: Arc<Config>) {
        self.series
            .configure(config.sessions().next().unwrap(), config.clone(), self.now);
        self.config = config;
    }

    fn wait(&mut self, seconds: u64) {
        self.now.instant += Duration::from_secs(seconds);
        self.now.wall += Duration::from_secs(seconds);
        self.series.refresh(self.now);
    }

    fn add(&mut self, run: Run) {
        self.wait(1);
        let event = SessionEvent::Finished(Arc::new(run.0));
        self.series
            .note(&event, self.config.limits.series, self.now);
    }

    /// The value of each series of a family and cgroup, by one of its labels. A histogram gives its count.
    fn by(&self, key: &str, family: Family, cgroup: &str) -> Map<String, f64> {
        let mut values = Map::default();
        for block in self.series.report().blocks {
            if block.owner.as_ref().map_or("", |owner| &owner.path) != cgroup {
                continue;
            }
            for series in block.series.iter().filter(|series| series.family == family) {
                let value = match &series.value {
                    Value::Number(number) => *number,
                    Value::Histogram(histogram) => histogram.count() as f64,
                };
                let label = series.labels.get(key).unwrap_or_default();
                assert_eq!(values.insert(label.to_owned(), value), None, "{label}");
            }
        }
        values
    }

    fn seconds(&self, cgroup: &str) -> Map<String, f64> {
        self.by("function", Family::FunctionCpuSeconds, cgroup)
    }

    fn dropped(&self, reason: &str) -> f64 {
        let by_reason = self.by("reason", Family::Dropped, "");
        by_reason.get(reason).copied().unwrap_or(0.0)
    }

    fn state(&self) -> State {
        self.series.report().source.state
    }

    fn cgroups(&self) -> Vec<String> {
        let blocks = self.series.report().blocks;
        let owners = blocks.iter().filter_map(|block| block.owner.as_ref());
        let mut paths: Vec<_> = owners.map(|owner| owner.path.to_string()).collect();
        paths.sort();
        paths.dedup();
        paths
    }
}

/// A run of one second.
struct Run(FinishedRun);

impl Run {
    fn of(method: Method) -> Self {
        let mut run = FinishedRun {
            method,
            owners: vec![SampleOwner::default()],
            ..FinishedRun::default()
        };
        run.time.duration = Duration::from_secs(1);
        Self(run)
    }

    /// Of CPU time, with a sample for each millisecond.
    fn cpu() -> Self {
        let sample_type = SampleType {
            name: "cpu",
            unit: "nanoseconds",
            folded: FoldedValue::Samples,
        };
        Self::of(Method {
            kind: "cpu",
            time_per_sample: Some(Duration::from_millis(1)),
            rankings: vec![Ranking {
                by: "event",
                column: SAMPLES,
                sample_type,
            }],
            clock: Some(CgroupClock::Cpu(CpuTime::All)),
            busiest: Some(64),
            ..Method::default()
        })
    }

    fn owner(&mut self, cgroup: &str) -> OwnerId {
        self.0.owners.push(SampleOwner {
            cgroup: Some(cgroup.into()),
            processor: None,
        });
        OwnerId(self.0.owners.len() as u32 - 1)
    }

    /// Adds the samples of a function, and their time to the cgroup's clock.
    fn sampled(mut self, cgroup: &str, name: &str, milliseconds: u64) -> Self {
        let function = Function {
            name: name.into(),
            module: "program".into(),
        };
        let mut functions = self.0.functions.to_vec();
        if !functions.contains(&function) {
            functions.push(function.clone());
        }
        let index = functions
            .iter()
            .position(|known| *known == function)
            .unwrap() as u32;
        self.0.frames = (0..functions.len() as u32)
            .map(|function| Frame {
                function,
                ..Frame::default()
            })
            .collect();
        self.0.functions = functions.into();
        let owner = self.owner(cgroup);
        let weights = [milliseconds, 0, 0, 0, 0, 0];
        self.0.stacks.push(StackSamples {
            owner,
            thread: None,
            stack: [index].into(),
            own: index,
            weights,
            levels: None,
            reason: None,
        });
        self.0.samples += milliseconds;
        self.growth(cgroup).during += Duration::from_millis(milliseconds);
        self
    }

    fn growth(&mut self, cgroup: &str) -> &mut ClockGrowth {
        self.0
            .cgroup_times
            .cgroups
            .entry(cgroup.into())
            .or_default()
    }

    /// The run comes after a gap, in which the cgroup used this much CPU time.
    fn after_gap(mut self, seconds: u64, cgroup: &str, milliseconds: u64) -> Self {
        self.0.cgroup_times.gap = Duration::from_secs(seconds);
        self.growth(cgroup).before = Duration::from_millis(milliseconds);
        self
    }
}

#[track_caller]
fn assert_values(values: &Map<String, f64>, expected: &[(&str, f64)]) {
    let is_there = |(name, value): &(&str, f64)| {
        values
            .get(*name)
            .is_some_and(|got| (got - value).abs() < 1e-9)
    };
    assert!(
        values.len() == expected.len() && expected.iter().all(is_there),
        "{values:?} is not {expected:?}"
    );
}
