//! The thread that names the runs of all sessions, so that waiting for names delays neither a ring nor a scrape.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::space::PlaceId;
use crate::config::SymbolDepth;
use crate::host::Host;
use crate::model::Map;
use crate::symbols::{Module, ModuleKey, ModuleStore, Settings};

/// The places of one run that have been opened so far.
pub type Opened = Arc<Mutex<Map<PlaceId, Module>>>;
type Job = Box<dyn FnOnce(&ModuleStore) + Send>;

#[derive(Clone)]
pub struct Namer {
    jobs: mpsc::Sender<Job>,
    pub store: ModuleStore,
}

impl Namer {
    /// The thread ends with the last clone.
    pub fn start(host: Arc<Host>, settings: Settings) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let store = ModuleStore::start(host, settings)?;
        let shared = store.clone();
        std::thread::Builder::new()
            .name("names".into())
            .spawn(move || {
                for job in queue {
                    let _ = catch_unwind(AssertUnwindSafe(|| job(&shared)));
                }
            })?;
        Ok(Self { jobs, store })
    }

    pub fn open(&self, places: Vec<(PlaceId, ModuleKey)>, depth: SymbolDepth, opened: Opened) {
        for (id, key) in places {
            opened.lock().insert(id, self.store.open(key, None, depth));
        }
    }

    /// Jobs run in the order of their coming.
    pub fn ask(&self, job: impl FnOnce(&ModuleStore) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }

    pub fn memory(&self) -> usize {
        self.store.memory()
    }
}
