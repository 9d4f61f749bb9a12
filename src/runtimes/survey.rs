//! Tries every process of the node, for `doctor`.

use std::sync::Arc;
use std::time::Duration;

use super::memory::PageCache;
use super::recognise::{Recognised, candidates, denied_by_name, open_procfs_memory};
use crate::host::Host;
use crate::model::{Language, Mapping, Pid, RuntimeProcess};
use crate::symbols::{ModuleKey, ModuleStore, UnwindAnswer, UnwindTable};

const LONGEST_WAIT: Duration = Duration::from_secs(2);

fn table_of(store: &ModuleStore, pid: Pid, mapping: &Arc<Mapping>) -> Option<Arc<UnwindTable>> {
    let key = ModuleKey::File {
        mapping: mapping.clone(),
        lineage: vec![pid],
    };
    let answer = store.request_unwind_table(key, None);
    match answer.recv_timeout(LONGEST_WAIT).ok()? {
        UnwindAnswer::Kept(table) => table.upgrade(),
        UnwindAnswer::Owned(table) => Some(table),
        UnwindAnswer::Lost(..) => None,
    }
}

fn try_process(
    host: &Host,
    store: &ModuleStore,
    languages: &[Language],
    pid: Pid,
) -> Option<RuntimeProcess> {
    let mut mappings = host.mappings(pid).ok()?;
    mappings.retain(|mapping| mapping.path.is_absolute() && !mapping.is_anonymous());
    let mappings: Vec<_> = mappings.into_iter().map(Arc::new).collect();
    let recognise = |mapping| {
        let table = table_of(store, pid, &mapping)?;
        Recognised::new(mapping, table, languages)
    };
    let mut candidates = candidates(mappings.iter(), languages).into_iter();
    let found = candidates.find_map(recognise)?;
    let (version, problem) = match found.open(host, pid, open_procfs_memory, &mut PageCache::new())
    {
        Ok(process) => (process.reader.version(), None),
        Err(problem) => (found.version(), Some(problem)),
    };
    // A process that has ended meanwhile has no problem.
    host.process(pid).filter(|process| !process.zombie)?;
    Some(RuntimeProcess {
        pid,
        language: found.language(),
        version,
        problem,
    })
}

/// The processes that have one of these runtimes.
pub fn survey(host: &Host, store: &ModuleStore, languages: &[Language]) -> Vec<RuntimeProcess> {
    if languages.is_empty() {
        return Vec::new();
    }
    let processes = host.processes().into_iter();
    processes
        .filter_map(|process| {
            let found = try_process(host, store, languages, process.pid);
            found.or_else(|| denied_by_name(host, process.pid, languages))
        })
        .collect()
}
