//! ELF files: symbol tables, Go tables, PLTs, MiniDebugInfo, DWARF, function bounds and code.
#![no_main]

use std::sync::{Arc, LazyLock};

use pmuscope::config::{Config, SymbolDepth};
use pmuscope::host::Host;
use pmuscope::model::Mapping;
use pmuscope::symbols::{ModuleKey, ModuleRequest, ModuleStore, NameRequest, Settings};

static STORE: LazyLock<ModuleStore> = LazyLock::new(|| {
    let settings = Settings {
        memory: 1 << 20,
        symfs: Some("/".into()),
        ..Settings::live(&Config::default())
    };
    ModuleStore::start(Host::under("/".as_ref()).into(), settings).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let key = ModuleKey::File {
        mapping: Arc::new(Mapping {
            path: file.path().into(),
            ..Mapping::default()
        }),
        lineage: Vec::new(),
    };
    let module = STORE.open(key, None, SymbolDepth::Dwarf);
    let offsets: Vec<_> = (0..0x1400).step_by(0x50).collect();
    STORE.inspect(&module, &offsets, &offsets[offsets.len() - 4..]);
    let names = STORE.name(NameRequest {
        modules: vec![ModuleRequest {
            module,
            disassemble: offsets.clone(),
            offsets: offsets.clone(),
        }],
        depth: SymbolDepth::Dwarf,
        deadline: None,
        kernel_changed: false,
        kernel_unchanged_since: None,
        recorded_kernel: None,
    });
    for offset in offsets {
        let symbol = names.modules[0].symbol(offset);
        if let Some((start, end)) = symbol.range {
            assert!((start..end).contains(&symbol.file_address));
        }
    }
});
