//! A JIT's perf map, read in two halves as it grows.
#![no_main]

use std::io::Write;

use pmuscope::config::{Config, SymbolDepth};
use pmuscope::host::Host;
use pmuscope::symbols::{ModuleKey, ModuleStore, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("tmp")).unwrap();
    let mut file = std::fs::File::create(root.path().join("tmp/perf-1.map")).unwrap();
    let settings = Settings {
        memory: 1 << 20,
        symfs: Some(root.path().into()),
        ..Settings::live(&Config::default())
    };
    let store = ModuleStore::start(Host::under(root.path()).into(), settings).unwrap();
    let module = store.open(ModuleKey::Jit(1), None, SymbolDepth::Elf);
    let (first, second) = bytes.split_at(bytes.len() / 2);
    for half in [first, second] {
        file.write_all(half).unwrap();
        let inspection = store.inspect(&module, &[0, 0x1008, 0x2000, u64::MAX], &[]);
        for symbol in inspection.symbols {
            if let Some((start, end)) = symbol.range {
                assert!((start..end).contains(&symbol.file_address));
            }
        }
    }
});
