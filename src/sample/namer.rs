//! The threads that read symbol files for all sessions, so that a slow file delays neither a ring nor a scrape. One
//! opens files and the other reads them, since a process can exit while a large table is read.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::space::PlaceId;
use crate::config::SymbolDepth;
use crate::host::Host;
use crate::model::Map;
use crate::symbols::{Holder, Module, Place, Settings, Symbolizer};

/// The places of one run that have been opened so far.
pub type Opened = Arc<Mutex<Map<PlaceId, Module>>>;
type Job = Box<dyn FnOnce(&mut Symbolizer) + Send>;

enum Request {
    Open(Vec<(PlaceId, Place)>, SymbolDepth, Opened),
    Read(Job),
}

impl Request {
    /// Does the part that reads no table, and returns the rest.
    fn begin(self, host: &Host, holder: &Holder) -> Option<Job> {
        let (mut places, depth, opened) = match self {
            Self::Open(places, depth, opened) => (places, depth, opened),
            Self::Read(job) => return Some(job),
        };
        if depth != SymbolDepth::None {
            places.retain(|(id, place)| {
                holder
                    .open(host, place)
                    .map(|file| opened.lock().insert(*id, file))
                    .is_none()
            });
        }
        (!places.is_empty()).then(|| -> Job {
            Box::new(move |symbolizer| {
                for (id, place) in places {
                    let module = symbolizer.open(&place, depth);
                    opened.lock().insert(id, module);
                }
            })
        })
    }
}

#[derive(Clone)]
pub struct Namer {
    requests: mpsc::Sender<Request>,
    memory: Arc<AtomicUsize>,
}

impl Namer {
    /// The threads end with the last clone.
    pub fn start(host: Arc<Host>, settings: Settings) -> std::io::Result<Self> {
        let ((requests, asked), (jobs, queue)) = (mpsc::channel::<Request>(), mpsc::channel());
        let (holder, memory) = (Holder::default(), Arc::new(AtomicUsize::new(0)));
        let fresh = {
            let (host, holder) = (host.clone(), holder.clone());
            move |settings| Symbolizer::new(host.clone(), settings).holding(holder.clone())
        };
        std::thread::Builder::new()
            .name("files".into())
            .spawn(move || {
                for request in asked {
                    if let Ok(Some(job)) =
                        catch_unwind(AssertUnwindSafe(|| request.begin(&host, &holder)))
                    {
                        let _ = jobs.send(job);
                    }
                }
            })?;
        let shared = memory.clone();
        std::thread::Builder::new()
            .name("symbols".into())
            .spawn(move || {
                let mut symbolizer = fresh(settings);
                for job in queue {
                    if catch_unwind(AssertUnwindSafe(|| job(&mut symbolizer))).is_err() {
                        symbolizer = fresh(symbolizer.settings.clone());
                    }
                    shared.store(symbolizer.memory(), Ordering::Relaxed);
                }
            })?;
        Ok(Self { requests, memory })
    }

    /// The places are in `opened` before any later job runs.
    pub fn open(&self, places: Vec<(PlaceId, Place)>, depth: SymbolDepth, opened: Opened) {
        let _ = self.requests.send(Request::Open(places, depth, opened));
    }

    /// Jobs run in the order of their coming.
    pub fn ask(&self, job: impl FnOnce(&mut Symbolizer) + Send + 'static) {
        let _ = self.requests.send(Request::Read(Box::new(job)));
    }

    pub fn memory(&self) -> usize {
        self.memory.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Mapping;

    #[test]
    fn a_file_is_opened_while_another_is_still_being_read() {
        let settings = Settings {
            memory: 1 << 20,
            debug_dirs: Vec::new(),
            symfs: None,
        };
        let namer = Namer::start(Arc::new(Host::under("/".as_ref())), settings).unwrap();
        let (_reading, finished) = mpsc::channel::<()>();
        namer.ask(move |_| finished.recv().unwrap_or_default());
        let mapping = Arc::new(Mapping {
            path: std::env::current_exe().unwrap(),
            ..Mapping::default()
        });
        let opened = Opened::default();
        namer.open(
            vec![(
                7,
                Place::File {
                    mapping,
                    lineage: Vec::new(),
                },
            )],
            SymbolDepth::Elf,
            opened.clone(),
        );
        let module = (0..3000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            opened.lock().remove(&7)
        });
        assert!(module.unwrap().identity().is_some());
    }
}
