//! The store's own interface, and what the other tests need to use it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pmuscope::config::{Config, SymbolDepth};
use pmuscope::host::Host;
use pmuscope::model::{CgroupId, Device, FileId, Inode, Mapping, Pid};
use pmuscope::symbols::{
    Module, ModuleKey, ModuleNames, ModuleRequest, ModuleStore, NameRequest, Names, Settings,
};

use crate::support::*;

/// A deadline that no test reaches.
pub const PATIENT: Duration = Duration::from_secs(60);

pub fn store_of(memory: usize) -> ModuleStore {
    let settings = Settings {
        memory,
        ..Settings::live(&Config::default())
    };
    ModuleStore::start(Host::under("/".as_ref()).into(), settings).unwrap()
}

/// With the default limit.
pub fn store() -> ModuleStore {
    store_of(24 << 20)
}

pub fn inode_of(path: impl AsRef<Path>) -> Inode {
    let metadata = path.as_ref().metadata().unwrap();
    Inode {
        device: Device {
            major: rustix::fs::major(metadata.dev()),
            minor: rustix::fs::minor(metadata.dev()),
        },
        number: metadata.ino(),
        generation: None,
    }
}

pub fn key(pid: Pid, path: &str, inode: Inode) -> ModuleKey {
    ModuleKey::File {
        mapping: Arc::new(Mapping {
            path: path.into(),
            file: FileId::Inode(inode),
            ..Mapping::default()
        }),
        lineage: vec![pid],
    }
}

/// Opens a file as if a process of this cgroup had mapped it.
pub fn open_in(store: &ModuleStore, pid: Pid, path: &str, cgroup: u64) -> Module {
    let inode = inode_of(format!("/proc/{pid}/root{path}"));
    store.open(
        key(pid, path, inode),
        Some(CgroupId(cgroup)),
        SymbolDepth::Elf,
    )
}

pub fn open(store: &ModuleStore, path: &str, cgroup: u64) -> Module {
    open_in(store, std::process::id(), path, cgroup)
}

pub fn at(module: &Module, offsets: &[u64]) -> ModuleRequest {
    ModuleRequest {
        module: module.clone(),
        offsets: offsets.to_vec(),
        disassemble: Vec::new(),
    }
}

pub fn request(modules: Vec<ModuleRequest>, deadline: Duration) -> NameRequest {
    NameRequest {
        modules,
        depth: SymbolDepth::Elf,
        deadline: Some(deadline),
        kernel_changed: false,
        kernel_unchanged_since: None,
        recorded_kernel: None,
    }
}

pub fn function_at(names: &ModuleNames, offset: u64) -> String {
    let function = names.symbol(offset).function;
    function.as_deref().unwrap_or("[unknown]").into()
}

/// The function that each module has where the workload has `alpha`.
pub fn functions(names: &Names) -> Vec<String> {
    let offset = alpha();
    let modules = names.modules.iter();
    modules.map(|module| function_at(module, offset)).collect()
}

pub fn name_at(store: &ModuleStore, module: &Module, offset: u64) -> String {
    let names = store.name(request(vec![at(module, &[offset])], PATIENT));
    function_at(&names.modules[0], offset)
}

/// The offset of `alpha` in the workload, whose addresses are its file offsets.
pub fn alpha() -> u64 {
    symbol(&work(), "alpha").0
}

pub fn copy_of_work(folder: &tempfile::TempDir, name: &str) -> String {
    let path = format!("{}/{name}", folder.path().display());
    run(&["cp", &work(), &path]);
    path
}

/// How many descriptors this process has of files whose paths start so.
pub fn descriptors_of(prefix: impl AsRef<Path>) -> usize {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    entries
        .filter_map(|entry| entry.path().read_link().ok())
        .filter(|target| target.starts_with(&prefix))
        .count()
}

#[test]
fn a_file_is_opened_once_for_all_its_modules_and_closed_after_the_last() {
    let (store, folder) = (store(), folder());
    let path = copy_of_work(&folder, "app");
    let modules: Vec<_> = (0..20).map(|cgroup| open(&store, &path, cgroup)).collect();
    let offset = alpha();
    let asked = modules.iter().map(|module| at(module, &[offset])).collect();
    assert_eq!(
        functions(&store.name(request(asked, PATIENT))),
        ["alpha"; 20]
    );
    until("one descriptor", || descriptors_of(&path) == 1);
    drop(modules);
    until("the file to be closed", || descriptors_of(&path) == 0);
}

#[test]
fn more_files_than_can_stay_open_are_named_after_they_are_deleted() {
    let (store, folder) = (store(), folder());
    let (program, offset) = (work(), alpha());
    let mut asked = Vec::new();
    for index in 0..200 {
        let path = format!("{}/{index}", folder.path().display());
        std::fs::copy(&program, &path).unwrap();
        let module = open(&store, &path, 1);
        until("the file to be opened", || {
            pause(1);
            module.is_open()
        });
        std::fs::remove_file(path).unwrap();
        asked.push(at(&module, &[offset]));
    }
    until("the excess to be closed", || descriptors_of(&folder) <= 128);
    let names = store.name(request(asked, PATIENT));
    assert_eq!(functions(&names), ["alpha"; 200]);
}

#[test]
fn a_long_name_is_cut_for_labels_and_whole_when_inspected() {
    need!("objcopy");
    let (store, folder) = (store(), folder());
    let (path, long) = (copy_of_work(&folder, "app"), "a".repeat(1000));
    run(&["objcopy", "--redefine-sym", &format!("alpha={long}"), &path]);
    let module = open(&store, &path, 1);
    assert_eq!(name_at(&store, &module, alpha()).len(), 200);
    let inspection = store.inspect(&module, &[alpha()], &[alpha()]);
    assert_eq!(inspection.symbols[0].function.as_deref(), Some(&*long));
    let listed = inspection.listings[0].iter().map(|one| one.bytes.len() / 2);
    assert_eq!(listed.sum::<usize>() as u64, symbol(&work(), "alpha").1);
}
