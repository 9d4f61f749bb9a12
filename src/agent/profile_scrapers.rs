//! The clients of `/debug/pprof/profile`. One that keeps asking gets each run once, also those that end between two
//! of its requests.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::history::HistoryThread;
use super::run_queue::{EndedRun, Interest, RunQueue};
use crate::model::{Map, Text};

/// Past this many, a client gets only the runs that end while it waits.
const MAX_REMEMBERED: usize = 64;
/// A client is remembered for as long as its last request took, and for this long at least.
const MIN_MEMORY: Duration = Duration::from_secs(5);

/// Clients are told apart by address and program, so that a look with `go tool pprof` takes nothing from a store.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scraper {
    address: IpAddr,
    user_agent_checksum: u32,
}

impl Scraper {
    pub fn new(address: IpAddr, user_agent: &str) -> Self {
        Self {
            address,
            user_agent_checksum: crc32fast::hash(user_agent.as_bytes()),
        }
    }
}

/// The queue of a client that is between two requests.
struct Kept {
    queue: Arc<RunQueue>,
    expiry: AbortHandle,
}

#[derive(Default)]
pub struct ProfileScrapers {
    kept: Mutex<Map<(Scraper, Text), Kept>>,
}

impl ProfileScrapers {
    /// Waits, and returns the runs of a session that have ended since the client's last answer.
    pub async fn next_runs(
        self: &Arc<Self>,
        history: &HistoryThread,
        scraper: Scraper,
        session: Text,
        time: Duration,
    ) -> Vec<Arc<EndedRun>> {
        let key = (scraper, session);
        let kept = self.kept.lock().remove(&key);
        let queue = match kept {
            Some(Kept { queue, expiry }) => {
                expiry.abort();
                queue
            }
            None => history.subscribe(Interest::Session(key.1.clone())),
        };
        tokio::time::sleep(time).await;
        let runs = std::iter::from_fn(|| queue.pop()).collect();
        self.keep(key, queue, time.max(MIN_MEMORY));
        runs
    }

    fn keep(self: &Arc<Self>, key: (Scraper, Text), queue: Arc<RunQueue>, time: Duration) {
        let mut kept = self.kept.lock();
        if kept.len() >= MAX_REMEMBERED {
            return;
        }
        let scrapers = self.clone();
        let expiring = key.clone();
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(time).await;
            scrapers.kept.lock().remove(&expiring);
        });
        let expiry = expiry.abort_handle();
        if let Some(replaced) = kept.insert(key, Kept { queue, expiry }) {
            replaced.expiry.abort();
        }
    }
}
