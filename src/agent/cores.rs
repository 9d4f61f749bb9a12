//! The cores that cgroups use, by the kernel's own CPU time. It is read only while someone looks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::export::page::Cores;
use crate::host::Cgroup;
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{CgroupId, CpuTime, Map};

/// Requests within this time share their figures.
const SHORTEST_SPAN: Duration = Duration::from_millis(900);
/// An older reading would not tell of now, so two are taken a moment apart.
const LONGEST_SPAN: Duration = Duration::from_secs(15);
const MOMENT: Duration = Duration::from_millis(300);

struct Reading {
    taken: Instant,
    node: Option<Duration>,
    cgroups: Map<CgroupId, (Arc<Cgroup>, Option<Duration>)>,
}

impl Reading {
    /// Of the cgroups that the config or any of its sessions selects.
    fn take(node: &Node, config: &Config) -> Self {
        let sessions = config.sessions().map(|session| session.scope());
        let scopes = sessions.chain(config.groups().map(|group| group.scope()));
        let narrowed = scopes.filter(|scope| scope.cgroups.is_some());
        let mut cgroups = Map::default();
        for scope in narrowed.chain([Default::default()]) {
            for cgroup in Selection::new(&config.cgroups, &scope).selected(&node.directory) {
                cgroups.entry(cgroup.id).or_insert_with(|| {
                    let time = node.directory.tree.cpu_time(&cgroup, CpuTime::All);
                    (cgroup, time)
                });
            }
        }
        Self {
            taken: Instant::now(),
            node: node.host.busy_time(CpuTime::All),
            cgroups,
        }
    }

    fn cores_since(&self, earlier: &Self, node: &Node) -> Cores {
        let span = self.taken - earlier.taken;
        let rate = |now: Option<Duration>, then: Option<Duration>| {
            Some(now?.saturating_sub(then?).div_duration_f64(span))
        };
        let whole = Arc::new(node.directory.owner(&"/".into()));
        let mut cgroups = vec![(whole, rate(self.node, earlier.node))];
        for (id, (cgroup, time)) in &self.cgroups {
            if &*cgroup.path != "/" {
                let then = earlier.cgroups.get(id).and_then(|(_, time)| *time);
                let owner = Arc::new(node.directory.owner(&cgroup.path));
                cgroups.push((owner, rate(*time, then)));
            }
        }
        Cores {
            seconds: span.as_secs_f64(),
            cgroups,
        }
    }
}

#[derive(Default)]
pub struct CoreMeter {
    last: Option<Reading>,
    cores: Cores,
}

impl CoreMeter {
    pub fn read(&mut self, node: &Node, config: &Config) -> &Cores {
        let earlier = match self.last.take() {
            Some(last) if last.taken.elapsed() < SHORTEST_SPAN => {
                self.last = Some(last);
                return &self.cores;
            }
            Some(last) if last.taken.elapsed() < LONGEST_SPAN => last,
            _ => {
                let first = Reading::take(node, config);
                std::thread::sleep(MOMENT);
                first
            }
        };
        let reading = self.last.insert(Reading::take(node, config));
        self.cores = reading.cores_since(&earlier, node);
        &self.cores
    }
}
