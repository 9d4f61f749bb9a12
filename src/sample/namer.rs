//! The thread that reads symbol files for all sessions, so that a slow file delays neither a ring nor a scrape.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use crate::host::Host;
use crate::symbols::{Settings, Symbolizer};

type Job = Box<dyn FnOnce(&mut Symbolizer) + Send>;

#[derive(Clone)]
pub struct Namer {
    jobs: mpsc::Sender<Job>,
    memory: Arc<AtomicUsize>,
}

impl Namer {
    /// The thread ends with the last clone.
    pub fn start(host: Arc<Host>, settings: Settings) -> std::io::Result<Self> {
        let ((jobs, queue), memory) = (mpsc::channel::<Job>(), Arc::new(AtomicUsize::new(0)));
        let shared = memory.clone();
        std::thread::Builder::new().name("symbols".into()).spawn(move || {
            let mut symbolizer = Symbolizer::new(host.clone(), settings);
            for job in queue {
                if catch_unwind(AssertUnwindSafe(|| job(&mut symbolizer))).is_err() {
                    symbolizer = Symbolizer::new(host.clone(), symbolizer.settings.clone());
                }
                shared.store(symbolizer.memory(), Ordering::Relaxed);
            }
        })?;
        Ok(Self { jobs, memory })
    }

    /// Jobs run in the order of their coming.
    pub fn ask(&self, job: impl FnOnce(&mut Symbolizer) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }

    pub fn memory(&self) -> usize {
        self.memory.load(Ordering::Relaxed)
    }
}
