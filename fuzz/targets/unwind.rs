//! An ELF file's unwind tables, walked from many addresses over a stack that is the file's own bytes.
#![no_main]

mod one_process;

use std::sync::LazyLock;

use pmuscope::config::Config;
use pmuscope::decode::Words;
use pmuscope::decode::record::Task;
use pmuscope::host::Host;
use pmuscope::model::{Arch, Mapping};
use pmuscope::symbols::{ModuleStore, Settings};
use pmuscope::unwind::{Loading, MAX_DEPTH, Unwinder, UserState, register_mask};

const STACK_START: u64 = 0x100;

static STORE: LazyLock<ModuleStore> = LazyLock::new(|| {
    let settings = Settings {
        memory: 0,
        symfs: Some("/".into()),
        ..Settings::live(&Config::default())
    };
    ModuleStore::start(Host::under("/".as_ref()).into(), settings).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mapping = Mapping {
        end: 0x10000,
        path: file.path().into(),
        ..Mapping::default()
    };
    let mut tasks = one_process::tasks(1, &[mapping]);
    let task = Task { pid: 1, tid: 1 };
    let origin = tasks.origin(Some(task), None, None).unwrap();

    for (arch, instruction_pointer) in [(Arch::X86_64, 8), (Arch::Arm64, 32)] {
        let mask = register_mask(arch).unwrap();
        let mut unwinder = Unwinder::new(STORE.clone(), arch, mask, Loading::AtOnce).unwrap();
        let mut registers = vec![STACK_START.to_le_bytes(); mask.count_ones() as usize];
        for address in (0x200u64..0x800).step_by(0x14) {
            registers[instruction_pointer] = address.to_le_bytes();
            let user = UserState {
                registers: Words(&registers),
                stack: bytes,
                chain: Words::new(bytes),
            };
            let mut frames = Vec::new();
            unwinder
                .unwind(&mut tasks, origin, user, None, &mut frames)
                .unwrap();
            assert!((1..=MAX_DEPTH + 1).contains(&frames.len()));
        }
    }
});
