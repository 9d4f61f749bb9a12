//! How the agent's own parts, such as the push, report their state and what they dropped.

use tokio::sync::watch;

use crate::model::{Family, Labels, Problem, Report, Series, Source, Totals};

#[derive(Default)]
struct Status {
    /// `None` for a part that is off, or that has no state to show.
    source: Option<Source>,
    totals: Totals,
}

/// The writing end, which the part owns.
pub struct ServiceStatus {
    /// The value of the `source` label.
    pub name: &'static str,
    status: watch::Sender<Status>,
}

impl ServiceStatus {
    pub fn set_state(&self, detail: String, problem: Option<Problem>) {
        let problems = problem.into_iter().collect();
        let source = Source::new("service", self.name.into(), false, detail, problems);
        self.status
            .send_modify(|status| status.source = Some(source));
    }

    pub fn clear_state(&self) {
        self.status.send_modify(|status| status.source = None);
    }

    pub fn add(&self, family: Family, labels: Labels, amount: f64) {
        self.status
            .send_modify(|status| status.totals.add(family, labels, amount));
    }

    pub fn count_dropped(&self, reason: &str, count: u64) {
        self.status
            .send_modify(|status| status.totals.dropped(self.name, reason, count));
    }
}

/// The reading ends.
#[derive(Default)]
pub struct Services(Vec<watch::Receiver<Status>>);

impl Services {
    pub fn add(&mut self, name: &'static str) -> ServiceStatus {
        let (status, receiver) = watch::channel(Status::default());
        self.0.push(receiver);
        ServiceStatus { name, status }
    }

    pub fn reports(&self) -> impl Iterator<Item = Report> {
        self.0.iter().filter_map(|status| {
            Some(Report {
                source: status.borrow().source.clone()?,
                blocks: Vec::new(),
                latest: None,
            })
        })
    }

    pub fn series(&self) -> Vec<Series> {
        let mut series = Vec::new();
        for status in &self.0 {
            series.extend(status.borrow().totals.series());
        }
        series
    }
}
