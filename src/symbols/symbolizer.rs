//! Opens modules while their processes live, and names addresses in them later.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::cache::Cache;
use super::disassembly::{Instruction, disassemble};
use super::elf::{self, address_of, offset_of};
use super::holder::Holder;
use super::image::{Image, Key};
use super::kallsyms::{self, Kallsyms};
use super::module::{Content, ModuleKey, OpenModule};
use super::root::{Root, open_regular};
use super::symtab::Functions;
use super::{Symbol, dwarf, locate, perf_map};
use crate::config::{Config, SymbolDepth};
use crate::host::Host;
use crate::model::{Mapping, Pid, Problem, Text, text};

/// How long kallsyms is trusted for BPF programs, when no change was reported.
const LOOSE_CODE_AGE: Duration = Duration::from_secs(10);
const MAX_FUNCTION: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub memory: usize,
    pub debug_dirs: Vec<PathBuf>,
    /// For a recording, the folder that its paths start from.
    pub symfs: Option<PathBuf>,
}

impl Settings {
    pub fn live(config: &Config) -> Self {
        Self {
            memory: config.limits.symbol_memory.0 as usize,
            debug_dirs: config.debug_dirs.clone(),
            symfs: None,
        }
    }
}

/// What a recording says of the kernel that it ran on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordedKernel {
    pub build_id: Option<Vec<u8>>,
    pub release: Option<Text>,
    /// The address of `_text`, or if the flag is set, of `_stext`.
    pub anchor: Option<(u64, bool)>,
}

pub struct Symbolizer {
    host: Arc<Host>,
    pub settings: Settings,
    /// `None` when the samples are this kernel's own.
    pub recorded_kernel: Option<RecordedKernel>,
    cache: Cache,
    kallsyms: Option<Arc<Kallsyms>>,
    kernel_changed: bool,
    holder: Holder,
    problems: Vec<Problem>,
}

impl Symbolizer {
    pub fn new(host: Arc<Host>, settings: Settings) -> Self {
        let (cache, holder, problems) = Default::default();
        Self {
            host,
            settings,
            recorded_kernel: None,
            cache,
            kallsyms: None,
            kernel_changed: false,
            holder,
            problems,
        }
    }

    pub fn memory(&self) -> usize {
        self.cache.bytes + self.kallsyms.as_ref().map_or(0, |table| table.bytes())
    }

    /// What kept names or lines from being found since the last call.
    pub fn take_problems(&mut self) -> Vec<Problem> {
        std::mem::take(&mut self.problems)
    }

    fn complain(&mut self, problem: Problem) {
        if self.problems.len() < 16 && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// Kernel code, such as a BPF program, came or went.
    pub fn note_kernel_change(&mut self) {
        self.kernel_changed = true;
    }

    /// Shares the allowance of open files with a holder on another thread.
    pub fn holding(self, holder: Holder) -> Self {
        Self { holder, ..self }
    }

    fn hold(&mut self, image: Image) -> Content {
        let image = Arc::new(image);
        let held = self.holder.image(&image);
        if held.is_none() {
            self.functions(image.key, Some(&image));
        }
        Content::Elf(image.key, held)
    }

    fn locate(&mut self, mapping: &Mapping, lineage: &[Pid]) -> Option<Image> {
        if mapping.path == Path::new("[vdso]") {
            return locate::vdso(mapping, self.settings.symfs.is_some());
        }
        let found = match &self.settings.symfs {
            _ if !mapping.path.is_absolute() => return None,
            Some(symfs) => locate::recorded(symfs, mapping),
            None => locate::live(&self.host, lineage, mapping),
        };
        match found.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::InvalidData) => {
                let cause = format!(
                    "{} is not the recorded file: its build id differs",
                    mapping.path.display()
                );
                self.complain(Problem::degraded(
                    cause,
                    "point --symfs at a copy of the recorded machine's files",
                ));
            }
            Err(ErrorKind::PermissionDenied) if !self.host.privilege().sys_ptrace => {
                self.complain(Problem::degraded(
                    "the files of other users' processes cannot be read",
                    "grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
                ));
            }
            _ => {}
        }
        found.ok()
    }

    /// The sooner this is called, the likelier it is that the process still runs.
    pub fn open(&mut self, place: &ModuleKey, depth: SymbolDepth) -> OpenModule {
        let wanted = depth != SymbolDepth::None;
        let (name, content) = match place {
            ModuleKey::Kernel => ("[kernel]".into(), Content::Kernel),
            ModuleKey::Opaque(name) => (name.clone(), Content::Nothing),
            ModuleKey::Firmware(path) => {
                match path.as_ref().map(|path| {
                    self.open_file(path)
                        .map_err(|error| format!("{}: {error}", path.display()))
                }) {
                    Some(Ok(module)) => return module,
                    Some(Err(cause)) => {
                        self.complain(Problem::degraded(cause, "correct `firmware`"))
                    }
                    None => {}
                }
                ("[firmware]".into(), Content::Nothing)
            }
            ModuleKey::File { mapping, lineage } => {
                let image = wanted.then(|| self.locate(mapping, lineage)).flatten();
                return OpenModule::of_file(
                    mapping,
                    image.map_or(Content::Nothing, |image| self.hold(image)),
                );
            }
            ModuleKey::Jit(pid) => {
                let file = wanted
                    .then(|| self.holder.perf_map(|| self.perf_map(*pid)))
                    .flatten();
                return OpenModule::of_jit(
                    file.map_or(Content::LatePerfMap(*pid), Content::PerfMap),
                );
            }
        };
        OpenModule { name, content }
    }

    /// Opens a place's file again, if there was no room to hold it.
    pub fn reopen(&mut self, place: &ModuleKey, mut module: OpenModule) -> OpenModule {
        if let (Content::Elf(key, image @ None), ModuleKey::File { mapping, lineage }) =
            (&mut module.content, place)
        {
            *image = self
                .locate(mapping, lineage)
                .filter(|again| again.key == *key)
                .map(Arc::new);
        }
        module
    }

    /// Opens a file that the operator named.
    pub fn open_file(&mut self, path: &Path) -> io::Result<OpenModule> {
        let path = path.canonicalize()?;
        let image = Image::of_file(
            open_regular(&path)?,
            path.clone(),
            Some(Arc::new(Root::new("/".as_ref())?)),
        )?;
        self.functions(image.key, Some(&image))
            .ok_or_else(|| io::Error::other("not a little-endian ELF file"))?;
        Ok(OpenModule {
            name: text(path.as_os_str().as_bytes()),
            content: Content::Elf(image.key, Some(Arc::new(image))),
        })
    }

    fn perf_map(&self, pid: Pid) -> Option<File> {
        match &self.settings.symfs {
            Some(symfs) => open_regular(&symfs.join(format!("tmp/perf-{pid}.map"))).ok(),
            None => locate::perf_map(&self.host, pid),
        }
    }

    fn file_budget(&self) -> usize {
        self.settings
            .memory
            .saturating_sub(self.kallsyms.as_ref().map_or(0, |table| table.bytes()))
    }

    fn functions(&mut self, key: Key, image: Option<&Image>) -> Option<Arc<Functions>> {
        self.cache.get(key).unwrap_or_else(|| {
            let image = image?;
            let functions = Functions::load(image, &self.settings.debug_dirs).map(Arc::new);
            (!image.changed()).then_some(())?;
            self.cache
                .insert(key, functions.clone(), self.file_budget());
            functions
        })
    }

    /// Names sorted offsets of a place.
    pub fn lookup(
        &mut self,
        module: &OpenModule,
        offsets: &[u64],
        depth: SymbolDepth,
    ) -> Vec<Symbol> {
        let segments = match &module.content {
            Content::Elf(key, image) => self
                .functions(*key, image.as_deref())
                .map(|functions| functions.segments.clone()),
            _ => None,
        };
        let address = |offset: &u64| {
            segments.as_ref().map_or(*offset, |segments| {
                address_of(segments, *offset).unwrap_or(u64::MAX)
            })
        };
        self.lookup_addresses(
            module,
            &offsets.iter().map(address).collect::<Vec<_>>(),
            depth,
        )
    }

    /// Names addresses as the module's own tables spell them. For a JIT they must be sorted.
    pub fn lookup_addresses(
        &mut self,
        module: &OpenModule,
        addresses: &[u64],
        depth: SymbolDepth,
    ) -> Vec<Symbol> {
        let blank = |address: &u64| Symbol {
            file_address: *address,
            module: module.name.clone(),
            ..Symbol::default()
        };
        let mut symbols: Vec<_> = addresses.iter().map(blank).collect();
        let mut from_map = |file: &File| {
            let found = perf_map::lookup(file, addresses).unwrap_or_default();
            symbols
                .iter_mut()
                .zip(found)
                .for_each(|(symbol, found)| found.into_iter().for_each(|found| symbol.name(found)));
        };
        match &module.content {
            _ if depth == SymbolDepth::None => {}
            Content::Nothing => {}
            Content::PerfMap(file) => from_map(file),
            Content::LatePerfMap(pid) => self.perf_map(*pid).iter().for_each(from_map),
            Content::Kernel => self.name_in_kernel(&mut symbols),
            Content::Elf(key, image) => self.name_in_file(
                *key,
                image.as_deref().filter(|image| !image.changed()),
                &mut symbols,
                depth,
            ),
        }
        symbols
    }

    fn name_in_file(
        &mut self,
        key: Key,
        image: Option<&Image>,
        symbols: &mut [Symbol],
        depth: SymbolDepth,
    ) {
        let Some(functions) = self.functions(key, image) else {
            return;
        };
        let root = image.and_then(|image| Some(image.root.as_ref()?.name.clone()));
        let mut previous: Option<(Option<u64>, Symbol)> = None;
        for symbol in symbols.iter_mut() {
            let (file_address, start) = (
                symbol.file_address,
                functions
                    .table
                    .entry(symbol.file_address)
                    .map(|entry| entry.start),
            );
            if let Some((_, same)) = previous.as_ref().filter(|previous| previous.0 == start) {
                *symbol = Symbol {
                    file_address,
                    ..same.clone()
                };
                continue;
            }
            (symbol.root, symbol.build_id) = (root.clone(), functions.build_id.clone());
            functions
                .table
                .find(file_address, image)
                .into_iter()
                .for_each(|found| symbol.name(found));
            previous = Some((start, symbol.clone()));
        }
        if let Some(image) = image.filter(|_| depth == SymbolDepth::Dwarf)
            && dwarf::add_lines(
                image,
                &self.settings.debug_dirs,
                self.settings.memory as u64,
                symbols,
            )
            .is_err()
        {
            let cause = format!(
                "{} has no lines: its DWARF is larger than limits.symbol_memory",
                image.path.display()
            );
            self.complain(Problem::degraded(cause, "raise the limit"));
        }
    }

    /// What to add to a recording's kernel addresses to get this kernel's, if it is the same kernel.
    fn kernel_shift(&self, table: &Kallsyms) -> Option<u64> {
        let Some(recorded) = &self.recorded_kernel else {
            return Some(0);
        };
        let shift = recorded
            .anchor
            .map(|(address, stext)| table.anchors[usize::from(stext)].wrapping_sub(address))?;
        // Without a build id, only the same release at the same address passes for the same kernel.
        (recorded.build_id.is_some() || shift == 0).then_some(shift)
    }

    fn is_recorded_kernel(&self, recorded: &RecordedKernel) -> bool {
        match &recorded.build_id {
            Some(id) => {
                let running = std::fs::read(self.host.sys.join("kernel/notes"))
                    .ok()
                    .and_then(|notes| elf::build_id(&notes, 4));
                running.is_some_and(|running| locate::same_build(id, &running))
            }
            None => {
                recorded.release.as_deref().map(str::as_bytes)
                    == Some(rustix::system::uname().release().to_bytes())
            }
        }
    }

    fn kallsyms(&mut self, symbols: &[Symbol]) -> Result<Arc<Kallsyms>, Problem> {
        let changed = self.kernel_changed;
        let stale = |table: &mut Arc<Kallsyms>| {
            let doubtful = changed || table.read.elapsed() > LOOSE_CODE_AGE;
            table.modules != kallsyms::modules(&self.host)
                || (doubtful
                    && symbols
                        .iter()
                        .any(|symbol| table.is_loose(symbol.file_address)))
        };
        self.kallsyms.take_if(stale);
        if let Some(table) = &self.kallsyms {
            return Ok(table.clone());
        }
        let table = Arc::new(Kallsyms::load(&self.host)?);
        self.kallsyms = Some(table.clone()).filter(|table| table.bytes() <= self.settings.memory);
        self.kernel_changed = false;
        self.cache.shrink(self.file_budget());
        Ok(table)
    }

    fn name_in_kernel(&mut self, symbols: &mut [Symbol]) {
        let other = || {
            Problem::degraded(
                "kernel functions show as [unknown]: the recording is of another kernel",
                "replay it on that kernel",
            )
        };
        if self
            .recorded_kernel
            .as_ref()
            .is_some_and(|recorded| !self.is_recorded_kernel(recorded))
        {
            return self.complain(other());
        }
        let (shift, table) = match self
            .kallsyms(symbols)
            .and_then(|table| Ok((self.kernel_shift(&table).ok_or_else(other)?, table)))
        {
            Ok(found) => found,
            Err(problem) => return self.complain(problem),
        };
        for symbol in symbols {
            let address = symbol.file_address.wrapping_add(shift);
            // Modules and BPF programs may have lain elsewhere when the recording was made.
            if let Some((found, module)) = table
                .find(address)
                .filter(|_| self.recorded_kernel.is_none() || table.text.contains(&address))
            {
                (symbol.file_address, symbol.module) =
                    (address, module.unwrap_or_else(|| symbol.module.clone()));
                symbol.name(found);
            }
        }
    }

    /// The instructions in a range of file addresses, or at most its first MiB.
    pub fn disassemble(
        &mut self,
        module: &OpenModule,
        (start, end): (u64, u64),
        most: usize,
    ) -> Option<Vec<Instruction>> {
        let Content::Elf(key, Some(image)) = &module.content else {
            return None;
        };
        let functions = self
            .cache
            .get(*key)
            .or_else(|| (most > 1).then(|| self.functions(*key, Some(image))))??;
        let code = image
            .read_up_to(
                offset_of(&functions.segments, start)?,
                end.checked_sub(start)?.min(MAX_FUNCTION),
            )
            .filter(|_| !image.changed())?;
        Some(
            disassemble(functions.arch, &code, start)
                .take(most)
                .collect(),
        )
    }
}
