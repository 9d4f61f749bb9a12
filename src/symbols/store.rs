//! The handle through which files are opened and addresses named.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use super::{
    Inspection, ModuleKey, ModuleNames, ModuleRequest, NameRequest, Names, OpenModule, Settings,
    Symbolizer, label,
};
use crate::config::SymbolDepth;
use crate::host::Host;
use crate::model::CgroupId;

const QUEUE_LENGTH: usize = 4096;
const LONGEST_INSTRUCTION: u64 = 15;

type Job = Box<dyn FnOnce(&mut Symbolizer) + Send>;

#[derive(Clone, Debug)]
pub struct Module(Arc<(ModuleKey, OnceLock<OpenModule>)>);

impl Module {
    pub fn key(&self) -> &ModuleKey {
        &self.0.0
    }

    fn opened(&self, symbolizer: &mut Symbolizer, depth: SymbolDepth) -> &OpenModule {
        self.0.1.get_or_init(|| symbolizer.open(self.key(), depth))
    }
}

#[derive(Clone)]
pub struct ModuleStore {
    jobs: mpsc::SyncSender<Job>,
    memory: Arc<AtomicUsize>,
}

fn name_module(
    symbolizer: &mut Symbolizer,
    asked: &ModuleRequest,
    request: &NameRequest,
) -> ModuleNames {
    let module = asked.module.opened(symbolizer, request.depth).clone();
    let module = symbolizer.reopen(asked.module.key(), module);
    let mut symbols = match asked.module.key() {
        ModuleKey::Firmware(_) => {
            symbolizer.lookup_addresses(&module, &asked.offsets, request.depth)
        }
        _ => symbolizer.lookup(&module, &asked.offsets, request.depth),
    };
    for symbol in &mut symbols {
        symbol.function = symbol.function.as_ref().map(label);
    }
    let addresses: Vec<_> = symbols.iter().map(|symbol| symbol.file_address).collect();
    let instruction = |offset| {
        let start = addresses[asked.offsets.binary_search(offset).ok()?];
        let range = (start, start.saturating_add(LONGEST_INSTRUCTION));
        Some(
            symbolizer
                .disassemble(&module, range, 1)?
                .pop()?
                .text
                .into(),
        )
    };
    ModuleNames {
        instructions: asked.disassemble.iter().map(instruction).collect(),
        returns: request
            .return_rules
            .then(|| module.c_library_returns(&addresses))
            .flatten(),
        symbols,
    }
}

impl ModuleStore {
    pub fn start(host: Arc<Host>, settings: Settings) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(QUEUE_LENGTH);
        let memory = Arc::new(AtomicUsize::new(0));
        let shared = memory.clone();
        std::thread::Builder::new()
            .name("symbols".into())
            .spawn(move || {
                let mut symbolizer = Symbolizer::new(host, settings);
                for job in queue {
                    job(&mut symbolizer);
                    shared.store(symbolizer.memory(), Ordering::Relaxed);
                }
            })?;
        Ok(Self { jobs, memory })
    }

    pub fn configure(&self, settings: Settings) {
        let _ = self
            .jobs
            .send(Box::new(|symbolizer| symbolizer.settings = settings));
    }

    pub fn open(&self, key: ModuleKey, _cgroup: Option<CgroupId>, depth: SymbolDepth) -> Module {
        let module = Module(Arc::new((key, OnceLock::new())));
        let shared = module.clone();
        let _ = self.jobs.try_send(Box::new(move |symbolizer| {
            shared.opened(symbolizer, depth);
        }));
        module
    }

    pub fn name(&self, request: NameRequest) -> Names {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self.jobs.send(Box::new(move |symbolizer| {
            symbolizer.recorded_kernel = request.recorded_kernel.clone();
            if request.kernel_changed {
                symbolizer.note_kernel_change();
            }
            let modules = request.modules.iter();
            let _ = reply.send(Names {
                modules: modules
                    .map(|asked| name_module(symbolizer, asked, &request))
                    .collect(),
                problems: symbolizer.take_problems(),
                dropped: Vec::new(),
            });
        }));
        answer.recv().unwrap_or_default()
    }

    pub fn inspect(&self, module: &Module, offsets: &[u64], _disassemble: &[u64]) -> Inspection {
        let mut names = self.name(NameRequest {
            modules: vec![ModuleRequest {
                module: module.clone(),
                offsets: offsets.to_vec(),
                disassemble: Vec::new(),
            }],
            depth: SymbolDepth::Dwarf,
            deadline: None,
            kernel_changed: false,
            recorded_kernel: None,
            return_rules: false,
        });
        Inspection {
            symbols: names.modules.pop().unwrap_or_default().symbols,
            listings: Vec::new(),
            problems: names.problems,
        }
    }

    pub fn memory(&self) -> usize {
        self.memory.load(Ordering::Relaxed)
    }
}
