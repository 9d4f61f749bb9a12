//! The frames and functions of a run's locations, made from the store's answers.

use std::sync::Arc;

use super::cachelines::{CacheLines, Touch};
use crate::model::{
    ContendedLine, Frame, FrameKind, FrameTable, Function, Line, LineUse, Map, SampleOwner, Set,
    Text,
};
use crate::symbols::{ModuleKey, ModuleNames, ModuleStore, Symbol, label};
use crate::tasks::{Location, ModuleId, RuntimeFrame};

/// The store's answers for one module.
pub struct ModuleAnswers {
    pub key: ModuleKey,
    /// Its own, and then those of its alternatives. Never empty.
    pub names: Vec<ModuleNames>,
}

/// Tells one function of a module from the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FunctionStart {
    alternative: usize,
    address: u64,
}

impl ModuleAnswers {
    fn function_start(&self, offset: u64) -> Option<FunctionStart> {
        let mut all = self.names.iter().enumerate();
        all.find_map(|(alternative, names)| {
            let address = names.function_start(offset)?;
            Some(FunctionStart {
                alternative,
                address,
            })
        })
    }

    /// By the first of the alternatives that has a function there.
    fn symbol(&self, offset: u64) -> Symbol {
        let (last, others) = self.names.split_last().expect("a module has its own names");
        let mut others = others.iter();
        let names = others.find(|names| names.function_start(offset).is_some());
        names.unwrap_or(last).symbol(offset)
    }
}

#[derive(Default)]
pub struct NamedLocations {
    pub table: FrameTable,
    modules: Map<ModuleId, ModuleAnswers>,
    /// For each of `modules`, the first one that got the same answers.
    first_alike: Map<ModuleId, ModuleId>,
    first_with_names: Map<Vec<ModuleNames>, ModuleId>,
    frames: Map<Location, u32>,
    /// The frames of whole functions, by the first of the modules that are alike.
    function_frames: Map<(ModuleId, FunctionStart), u32>,
    /// By frame, the stack of that frame alone. A run without callers has no others, and many cgroups and threads
    /// share each.
    lone_frames: Vec<Option<Arc<[u32]>>>,
    /// By path, the `module` label.
    labels: Map<Text, Text>,
    /// The modules that did not turn out to be the file whose unwind table was used, so their callers are not known.
    pub misread: Set<ModuleId>,
}

/// The function of the last symbol. Neighbouring addresses are mostly of one function, and share its name's memory.
struct LastFunction {
    name: Text,
    index: u32,
}

fn function_of(symbol: &Symbol, key: &ModuleKey, labels: &mut Map<Text, Text>) -> Function {
    let name = match (&symbol.function, key) {
        (Some(name), _) => name.clone(),
        (None, ModuleKey::Firmware(_)) => format!("{:#x}", symbol.file_address).into(),
        (None, _) => Function::UNKNOWN.into(),
    };
    let module = labels.entry(symbol.module.clone()).or_insert_with(|| {
        let file_name = symbol.module.rsplit('/').next().unwrap_or_default();
        label(&file_name.into())
    });
    Function {
        name,
        module: module.clone(),
    }
}

fn frame_of(symbol: Symbol, key: &ModuleKey, function: u32, instruction: Option<Text>) -> Frame {
    let offset = symbol.offset();
    let (kind, address) = match key {
        ModuleKey::Kernel => (FrameKind::Kernel, offset.unwrap_or(0)),
        ModuleKey::Jit(_) => (FrameKind::Runtime, symbol.file_address),
        _ => (FrameKind::Native, symbol.file_address),
    };
    Frame {
        kind,
        function,
        address,
        offset,
        mangled: symbol.mangled,
        path: Some(symbol.module),
        build_id: symbol.build_id,
        first_line: symbol.first_line,
        lines: symbol.lines,
        instruction,
    }
}

impl NamedLocations {
    /// With room for so many locations.
    pub fn with_capacity(locations: usize) -> Self {
        let mut named = Self::default();
        named.table.reserve(locations);
        named.frames.reserve(locations);
        named
    }

    pub fn function(&self, location: &Location) -> Option<&Function> {
        Some(self.table.function_of(*self.frames.get(location)?))
    }

    /// Takes in the answers for one module, and makes the frames of some sorted locations in it.
    pub fn add_module(&mut self, id: ModuleId, answers: ModuleAnswers, locations: &[Location]) {
        let key = &answers.key;
        let mut last: Option<LastFunction> = None;
        for location in locations {
            let symbol = answers.symbol(location.offset);
            let function = match (&last, &symbol.function) {
                (Some(last), Some(name)) if Arc::ptr_eq(&last.name, name) => last.index,
                _ => self
                    .table
                    .add_function(function_of(&symbol, key, &mut self.labels)),
            };
            last = symbol.function.clone().map(|name| LastFunction {
                name,
                index: function,
            });
            let instruction = answers.names[0].listing(location.offset).first();
            let instruction = instruction.map(|one| one.text.as_str().into());
            let frame = self
                .table
                .add_frame(frame_of(symbol, key, function, instruction));
            self.frames.insert(*location, frame);
        }
        let first = self.first_with_names.entry(answers.names.clone());
        self.first_alike.insert(id, *first.or_insert(id));
        self.modules.insert(id, answers);
    }

    /// `None` if the location lies in no known function.
    pub fn function_start(&self, location: Location) -> Option<FunctionStart> {
        let answers = self.modules.get(&location.module)?;
        answers.function_start(location.offset)
    }

    /// The frame that stands for the whole function around a location. `start` is its [`Self::function_start`].
    pub fn function_frame(&mut self, location: Location, start: Option<FunctionStart>) -> u32 {
        let Some(key) = self.first_alike.get(&location.module).copied().zip(start) else {
            return self.add_function_frame(location);
        };
        if let Some(known) = self.function_frames.get(&key) {
            return *known;
        }
        let frame = self.add_function_frame(location);
        self.function_frames.insert(key, frame);
        frame
    }

    fn add_function_frame(&mut self, location: Location) -> u32 {
        let Some(answers) = self.modules.get(&location.module) else {
            return self.frame(Location::UNKNOWN);
        };
        let symbol = answers.symbol(location.offset);
        let function =
            self.table
                .add_function(function_of(&symbol, &answers.key, &mut self.labels));
        let frame = frame_of(symbol, &answers.key, function, None);
        self.table.add_frame(frame.whole_function())
    }

    pub fn add_runtime_frame(&mut self, frame: &RuntimeFrame) {
        let function = &frame.function;
        let module = function.language.module();
        let index = self.table.add_function(Function {
            name: function.name.clone(),
            module: module.clone(),
        });
        let index = self.table.add_frame(Frame {
            kind: FrameKind::Runtime,
            function: index,
            address: frame.line.unwrap_or(0).into(),
            offset: Some(0),
            path: Some(module),
            first_line: function.first_line,
            lines: vec![Line {
                function: Some(function.name.clone()),
                file: function.file.clone(),
                line: frame.line,
            }],
            ..Frame::default()
        });
        self.frames.insert(frame.location, index);
    }

    /// The frame of a location. One that is no code, or that the store gave no answer for, gets a placeholder.
    pub fn frame(&mut self, location: Location) -> u32 {
        *self.frames.entry(location).or_insert_with(|| {
            let (kind, name) = match location.module {
                ModuleId::GAP => (FrameKind::Gap, Function::TRUNCATED),
                _ => (FrameKind::Native, Function::UNKNOWN),
            };
            let function = self.table.add_function(Function::placeholder(name));
            self.table.add_frame(Frame {
                kind,
                function,
                ..Frame::default()
            })
        })
    }

    pub fn stack(&mut self, locations: &[Location]) -> Arc<[u32]> {
        if let [alone] = locations {
            let frame = self.frame(*alone);
            return self.lone_frame(frame);
        }
        locations.iter().map(|one| self.frame(*one)).collect()
    }

    pub fn lone_frame(&mut self, frame: u32) -> Arc<[u32]> {
        self.lone_frames.resize(self.table.frame_count(), None);
        let stack = &mut self.lone_frames[frame as usize];
        stack.get_or_insert_with(|| [frame].into()).clone()
    }

    fn line_use(&mut self, touch: &Touch, variable: Option<Text>) -> LineUse {
        let index = self.frame(touch.location);
        let frame = self.table.frame(index);
        LineUse {
            offset: touch.offset,
            function: self.table.function_of(index).clone(),
            code: frame.offset.unwrap_or(frame.address),
            store: touch.store,
            variable,
            samples: touch.samples,
            contended: touch.contended,
        }
    }

    /// Without a store, no variable is named.
    pub fn contended_lines(
        &mut self,
        cachelines: &CacheLines,
        owners: &[SampleOwner],
        store: Option<&ModuleStore>,
    ) -> Vec<ContendedLine> {
        let variables = store
            .map(|store| cachelines.variables(store))
            .unwrap_or_default();
        let mut lines = Vec::new();
        for (line, counts) in cachelines
            .lines
            .iter()
            .filter(|(_, counts)| !counts.touches.is_empty())
        {
            let mut uses = Vec::new();
            for touch in &counts.touches {
                let address = line.address + u64::from(touch.offset);
                let variable = variables.get(&line.pid).and_then(|own| own.get(&address));
                uses.push(self.line_use(touch, variable.cloned()));
            }
            uses.sort();
            lines.push(ContendedLine {
                pid: line.pid,
                address: line.address,
                cgroup: owners[counts.owner.index()].cgroup.clone(),
                contended: counts.contended,
                uses,
            });
        }
        ContendedLine::joined(lines)
    }
}
