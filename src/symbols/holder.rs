//! Keeps a bounded number of files open, so that they can be read after their processes exit.

use std::fs::File;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::image::{Image, Key};
use super::locate;
use super::module::{Content, ModuleKey, OpenModule};
use crate::host::Host;
use crate::model::Map;

/// Files held open until their run ends. Past this, a file is read at once and closed.
const MAX_HELD: usize = 128;

#[derive(Default)]
struct Held {
    images: Map<Key, Weak<Image>>,
    perf_maps: Vec<Weak<File>>,
}

impl Held {
    fn has_room(&mut self) -> bool {
        let limit = getrlimit(Resource::Nofile)
            .current
            .map_or(usize::MAX, |limit| limit as usize / 16);
        self.images.retain(|_, image| image.strong_count() > 0);
        self.perf_maps.retain(|file| file.strong_count() > 0);
        self.images.len() + self.perf_maps.len() < MAX_HELD.min(limit)
    }
}

/// Clones share one allowance. A file is closed with the last module that uses it.
#[derive(Clone, Default)]
pub struct Holder(Arc<Mutex<Held>>);

impl Holder {
    pub(super) fn image(&self, image: &Arc<Image>) -> Option<Arc<Image>> {
        let mut held = self.0.lock();
        held.images
            .get(&image.key)
            .and_then(Weak::upgrade)
            .or_else(|| {
                held.has_room().then_some(())?;
                held.images.insert(image.key, Arc::downgrade(image));
                Some(image.clone())
            })
    }

    pub(super) fn perf_map(&self, open: impl FnOnce() -> Option<File>) -> Option<Arc<File>> {
        self.0.lock().has_room().then_some(())?;
        let file = Arc::new(open()?);
        self.0.lock().perf_maps.push(Arc::downgrade(&file));
        Some(file)
    }

    /// Opens a live process's file without reading its tables. What it declines is for `Symbolizer::open`.
    pub fn open(&self, host: &Host, place: &ModuleKey) -> Option<OpenModule> {
        match place {
            ModuleKey::File { mapping, lineage } if mapping.path.is_absolute() => {
                self.0.lock().has_room().then_some(())?;
                let image = self.image(&Arc::new(locate::live(host, lineage, mapping).ok()?))?;
                Some(OpenModule::of_file(
                    mapping,
                    Content::Elf(image.key, Some(image)),
                ))
            }
            ModuleKey::Jit(pid) => Some(OpenModule::of_jit(Content::PerfMap(
                self.perf_map(|| locate::perf_map(host, *pid))?,
            ))),
            _ => None,
        }
    }
}
