//! Code objects: their names and lines, and which of them an address of bytecode is in.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::layout::{
    BYTES_DATA, Bytecode, Layout, METHOD_FUNCTION, OBJECT_SIZE, OBJECT_TYPE, STRING_STATE,
};
use crate::decode::little_endian;
use crate::kernel::PAGE;
use crate::model::{Language, RuntimeFunction, Text};
use crate::runtimes::cache::Cache;
use crate::runtimes::lines::{LineTable, MAX_TABLE_BYTES};
use crate::runtimes::memory::{Memory, as_pointer};
use crate::runtimes::runtime::SourceFrame;
use crate::symbols::label;

const MAX_CHARACTERS: u64 = 512;
const MAX_BYTECODE: u64 = 16 << 20;
/// How many pages are searched backwards for the start of a code object that is not yet known.
const SEARCHED_PAGES: u64 = 2;
const MISSES: usize = 509;
const MAX_TRIES_TO_QUALIFY: u8 = 16;
/// An entry of a B-tree, with its part of a node.
const RANGE_BYTES: usize = 32;

/// Bits of a string's state.
const COMPACT: u8 = 1 << 5;
const ASCII: u8 = 1 << 6;

/// The addresses of the types that objects are checked against.
#[derive(Clone, Copy)]
pub struct Types {
    pub code: u64,
    pub frame: u64,
    pub function: u64,
    pub method: u64,
}

/// What tells a code object from the next one at its address.
#[derive(PartialEq, Eq)]
struct Identity {
    name: String,
    file: u64,
    lines: u64,
    first_line: u32,
    bytecode: Range<u64>,
}

/// Where the object that has a code's qualified name may be found.
#[derive(Clone, Copy)]
pub enum NamePlace {
    PythonFrames,
    NativeStack,
}

pub struct Code {
    /// No other code of the process has had this number, and none has 0.
    pub id: u64,
    address: u64,
    identity: Identity,
    function: Arc<RuntimeFunction>,
    /// Before 3.11, the function under its qualified name, once that has been found.
    qualified: OnceCell<Arc<RuntimeFunction>>,
    tries_to_qualify: [Cell<u8>; 2],
    lines: LineTable,
}

impl Code {
    pub fn bytecode(&self) -> &Range<u64> {
        &self.identity.bytecode
    }

    /// A pointer to the next instruction may stand just past the last.
    pub fn holds(&self, address: u64) -> bool {
        (self.bytecode().start..=self.bytecode().end).contains(&address)
    }

    /// The line of the instruction at an address.
    pub fn line_at(&self, address: u64) -> Option<u32> {
        let offset = address.saturating_sub(self.bytecode().start);
        self.lines.line_at(offset)
    }

    pub fn at_line(&self, line: Option<u32>) -> SourceFrame {
        SourceFrame {
            function: self.qualified.get().unwrap_or(&self.function).clone(),
            line,
        }
    }

    /// From 3.13 on, the interpreter puts a frame of its own under a class's `__init__`.
    pub fn is_the_interpreters_own(&self) -> bool {
        self.function.file.as_deref() == Some("__init__")
    }

    /// Whether to look for its qualified name in a place now. Each is tried only a few times.
    pub fn try_to_qualify(&self, place: NamePlace) -> bool {
        let tries = &self.tries_to_qualify[place as usize];
        let earlier = tries.replace(tries.get().saturating_add(1));
        self.qualified.get().is_none() && earlier < MAX_TRIES_TO_QUALIFY
    }
}

pub struct Codes {
    layout: Layout,
    types: Types,
    known: Cache<u64, Rc<Code>>,
    /// From the start of each known code's bytecode to its object.
    by_bytecode: BTreeMap<u64, u64>,
    /// Words at which no code was discovered. The same few are in the registers of most samples.
    misses: [u64; MISSES],
    last_id: u64,
}

impl Codes {
    pub fn new(layout: Layout, types: Types) -> Self {
        Self {
            layout,
            types,
            known: Cache::default(),
            by_bytecode: BTreeMap::new(),
            misses: [0; MISSES],
            last_id: 0,
        }
    }

    /// The string whose pointer lies at an address.
    fn string(&self, memory: &mut Memory, slot: u64) -> Option<String> {
        let string = memory.pointer(slot)?;
        let state = memory.u8(string + STRING_STATE)?;
        let width = usize::from(state >> 2 & 7);
        if state & COMPACT == 0 || ![1, 2, 4].contains(&width) {
            return None;
        }
        let data = match state & ASCII {
            0 => self.layout.wide_data,
            _ => self.layout.ascii_data,
        };
        let length = memory.u64(string + OBJECT_SIZE)?.min(MAX_CHARACTERS);
        let bytes = memory.bytes(string + data, length as usize * width)?;
        if state & ASCII != 0 {
            return String::from_utf8(bytes).ok();
        }
        let character = |bytes: &[u8]| {
            let number = little_endian(bytes) as u32;
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width).map(character).collect())
    }

    fn identity(&self, memory: &mut Memory, code: u64) -> Option<Identity> {
        let layout = &self.layout;
        if memory.u64(code + OBJECT_TYPE)? != self.types.code {
            return None;
        }
        let (start, length) = match layout.bytecode {
            Bytecode::Inline(at) => (code + at, memory.u64(code + OBJECT_SIZE)?.checked_mul(2)?),
            Bytecode::InBytes(at) => {
                let bytes = memory.pointer(code + at)?;
                (bytes + BYTES_DATA, memory.u64(bytes + OBJECT_SIZE)?)
            }
        };
        Some(Identity {
            name: self.string(memory, code + layout.code_name)?,
            file: memory.pointer(code + layout.code_file)?,
            lines: memory.pointer(code + layout.code_lines)?,
            first_line: memory.u32(code + layout.code_first_line)?,
            bytecode: start..start + length.min(MAX_BYTECODE),
        })
    }

    fn read(&mut self, memory: &mut Memory, address: u64, identity: Identity) -> Option<Code> {
        let file = self.string(memory, address + self.layout.code_file)?;
        let length = memory.u64(identity.lines + OBJECT_SIZE)?;
        let length = length.min(MAX_TABLE_BYTES as u64) as usize;
        let lines = memory.bytes(identity.lines + BYTES_DATA, length)?;
        self.last_id += 1;
        Some(Code {
            id: self.last_id,
            address,
            function: Arc::new(RuntimeFunction {
                language: Language::Python,
                name: label(&Text::from(&*identity.name)),
                file: Some(file.into()),
                first_line: Some(identity.first_line),
            }),
            qualified: OnceCell::new(),
            tries_to_qualify: Default::default(),
            lines: self.layout.line_format.decode(&lines, identity.first_line),
            identity,
        })
    }

    /// The code object at an address. What is known of it is checked, since code is freed like any other object.
    pub fn get(&mut self, memory: &mut Memory, address: u64) -> Option<Rc<Code>> {
        let identity = self.identity(memory, address)?;
        match self.known.get(&address) {
            Some(known) if known.identity == identity => return Some(known.clone()),
            Some(_) => memory.note_reuse(),
            None => {}
        }
        let code = Rc::new(self.read(memory, address, identity)?);
        let bytes =
            size_of::<Code>() + RANGE_BYTES + 2 * code.function.bytes() + code.lines.bytes();
        self.by_bytecode.insert(code.bytecode().start, address);
        self.known.insert(address, code.clone(), bytes);
        Some(code)
    }

    pub fn have_bytecode_inline(&self) -> bool {
        matches!(self.layout.bytecode, Bytecode::Inline(_))
    }

    /// The known code object that a word points to.
    pub fn known(&mut self, memory: &mut Memory, word: u64) -> Option<Rc<Code>> {
        self.known.get(&word)?;
        self.get(memory, word)
    }

    /// The code that a word points to, or that of the frame object that it points to.
    pub fn of_frame_or_code(&mut self, memory: &mut Memory, word: u64) -> Option<Rc<Code>> {
        let is_object =
            |memory: &mut Memory, word: u64| word.is_multiple_of(16) && memory.is_resident(word);
        if !is_object(memory, word) {
            return None;
        }
        let code = match memory.u64(word + OBJECT_TYPE)? {
            kind if kind == self.types.frame => memory.u64(word + self.layout.frame_code)?,
            _ => word,
        };
        is_object(memory, code).then(|| self.get(memory, code))?
    }

    /// The known code whose bytecode a word points into.
    pub fn known_by_bytecode(&mut self, memory: &mut Memory, word: u64) -> Option<Rc<Code>> {
        let (_, address) = self.by_bytecode.range(..=word).next_back()?;
        self.known.get(address).filter(|code| code.holds(word))?;
        self.get(memory, *address).filter(|code| code.holds(word))
    }

    /// The nearest code object that begins before an address.
    fn search_backwards(&self, memory: &mut Memory, address: u64) -> Option<u64> {
        let mut end = address & !7;
        for _ in 0..SEARCHED_PAGES {
            let start = end.checked_sub(1)? / PAGE as u64 * PAGE as u64;
            if !memory.is_resident(start) {
                return None;
            }
            let (words, _) = memory.rest_of_page(start)?[..(end - start) as usize].as_chunks();
            let wanted = self.types.code.to_le_bytes();
            if let Some(index) = words.iter().rposition(|word| *word == wanted) {
                return Some(start + 8 * index as u64 - OBJECT_TYPE);
            }
            end = start;
        }
        None
    }

    /// Like [`Self::known_by_bytecode`], for code that has not been met yet.
    pub fn discover_by_bytecode(&mut self, memory: &mut Memory, word: u64) -> Option<Rc<Code>> {
        let slot = (word / 8) as usize % MISSES;
        if self.misses[slot] == word || word % 2 == 1 || !memory.is_resident(word) {
            return None;
        }
        let address = self.search_backwards(memory, word);
        let code = address.and_then(|address| self.get(memory, address));
        let code = code.filter(|code| code.holds(word));
        if code.is_none() {
            self.misses[slot] = word;
        }
        code
    }

    /// Gives code the qualified name whose pointer lies at an address.
    pub fn qualify(&self, memory: &mut Memory, code: &Code, slot: u64) -> Option<()> {
        let name = self.string(memory, slot)?;
        // A decorator copies another function's name to its wrapper.
        let prefix = name.strip_suffix(&code.identity.name)?;
        if !prefix.is_empty() && !prefix.ends_with('.') {
            return None;
        }
        let function = RuntimeFunction {
            name: label(&name.into()),
            ..(*code.function).clone()
        };
        code.qualified.set(Arc::new(function)).ok()
    }

    /// Gives code the name of a word's object, if that is a function or a bound method with this very code.
    pub fn qualify_by_function(&self, memory: &mut Memory, code: &Code, word: u64) -> Option<()> {
        let qualifiers = self.layout.qualifiers?;
        let mut object =
            as_pointer(word).filter(|word| word % 16 == 0 && memory.is_resident(*word))?;
        if memory.u64(object + OBJECT_TYPE)? == self.types.method {
            object = memory.pointer(object + METHOD_FUNCTION)?;
        }
        let has_the_code = memory.u64(object + OBJECT_TYPE)? == self.types.function
            && memory.u64(object + qualifiers.function_code)? == code.address;
        has_the_code.then(|| self.qualify(memory, code, object + qualifiers.function_name))?
    }

    pub fn bytes(&self) -> usize {
        self.known.bytes()
    }

    pub fn forget(&mut self) {
        self.known = Cache::default();
        self.by_bytecode.clear();
    }
}
