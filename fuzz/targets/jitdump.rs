//! A jitdump file, read in two halves as it grows.
#![no_main]

use std::io::Write;
use std::sync::{Arc, LazyLock};

use pmuscope::config::{Config, SymbolDepth};
use pmuscope::host::Host;
use pmuscope::model::Mapping;
use pmuscope::symbols::{ModuleKey, ModuleStore, Settings};

static STORE: LazyLock<ModuleStore> = LazyLock::new(|| {
    let settings = Settings {
        memory: 1 << 20,
        symfs: Some("/".into()),
        ..Settings::live(&Config::default())
    };
    ModuleStore::start(Host::under("/".as_ref()).into(), settings).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let key = ModuleKey::JitDump {
        mapping: Arc::new(Mapping {
            path: file.path().into(),
            ..Mapping::default()
        }),
        lineage: Vec::new(),
    };
    let module = STORE.open(key, None, SymbolDepth::Elf);
    let (first, second) = bytes.split_at(bytes.len() / 2);
    for half in [first, second] {
        file.write_all(half).unwrap();
        let inspection = STORE.inspect(&module, &[0, 0x1008, 0x2000, u64::MAX], &[]);
        for symbol in inspection.symbols {
            if let Some((start, end)) = symbol.range {
                assert!((start..end).contains(&symbol.file_address));
            }
        }
    }
});
