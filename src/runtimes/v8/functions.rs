//! The names, files and lines of JavaScript functions.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::heap::{Characters, Object, untagged};
use super::layout::{
    FUNCTION_DATA, Layout, SCOPE_VARIABLE_COUNT, SCRIPT_ID, SCRIPT_LINE_OFFSET, SCRIPT_NAME,
    SCRIPT_SOURCE,
};
use super::positions::source_offset;
use crate::model::{Language, RuntimeFunction, Text};
use crate::runtimes::cache::Cache;
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::SourceFrame;
use crate::symbols::label;

/// A scope with so many variables has their names in one table, and not in a word each.
const MANY_VARIABLES: u64 = 75;
/// Line ends are counted in pieces of the source this long, in characters. Only their numbers are kept.
const PIECE: u64 = 2048;
/// No one sample counts more pieces of a script. A large one gets its lines over several samples.
const PIECES_PER_TURN: usize = 256;

struct Script {
    name: Option<Text>,
    /// The number of the line in which each piece that was counted begins.
    first_lines: RefCell<Vec<u32>>,
}

/// No two scripts of one heap have one id.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ScriptKey {
    script: Object,
    id: i32,
}

/// What tells a function from the next one at its address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FunctionKey {
    script: ScriptKey,
    /// Its number in its script, which follows its flags.
    number: u64,
    shared: Object,
}

/// Finding a line takes a read of the source, so the answers are kept.
#[derive(PartialEq, Eq, Hash)]
struct LineKey {
    script: ScriptKey,
    offset: u32,
}

/// Where an interpreted frame is.
#[derive(Clone, Copy)]
pub struct BytecodePlace {
    /// The tagged pointer.
    pub bytecode: u64,
    pub offset: u64,
}

pub struct Functions {
    layout: Layout,
    scripts: Cache<ScriptKey, Rc<Script>>,
    functions: Cache<Object, (FunctionKey, Arc<RuntimeFunction>)>,
    lines: Cache<LineKey, u32>,
    /// By the function and the offset in its bytecode. Most frames are callers, which stand where they stood before.
    interpreted: Cache<(FunctionKey, u64), SourceFrame>,
    piece_bytes: usize,
}

/// What a function's scope says of it.
struct Declaration {
    name: Option<String>,
    start: u32,
}

fn line_ends(memory: &mut Memory, source: Characters, start: u64, count: u64) -> Option<u32> {
    let width = source.width as usize;
    let bytes = memory.bytes(
        source.address + start * source.width,
        count as usize * width,
    )?;
    let is_end = |character: &&[u8]| matches!(character, [b'\n'] | [b'\n', 0]);
    Some(bytes.chunks(width).filter(is_end).count() as u32)
}

impl Functions {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            scripts: Cache::default(),
            functions: Cache::default(),
            lines: Cache::default(),
            interpreted: Cache::default(),
            piece_bytes: 0,
        }
    }

    /// The `SharedFunctionInfo` of the function object that a frame has. If the collector has moved that object, the
    /// old copy still tells it, until another object takes its place.
    pub fn shared_of(&self, memory: &mut Memory, word: u64) -> Option<Object> {
        let function = untagged(word).filter(|address| memory.is_resident(*address))?;
        let shared = memory.u64(function + self.layout.function_shared)?;
        Object::of_unknown(memory, shared)?.of_kind(&[self.layout.types.shared_function])
    }

    /// Whether a word points to a function's bytecode. Baseline code, or a profiler's data, may stand between them.
    pub fn has_bytecode(&self, memory: &mut Memory, shared: Object, word: u64) -> bool {
        let mut holder = shared;
        for _ in 0..3 {
            let offset = match holder.kind == self.layout.types.code {
                true => self.layout.release.code_deoptimization,
                false => FUNCTION_DATA,
            };
            match holder.field(memory, offset) {
                Some(data) if data.kind == self.layout.types.bytecode => {
                    return data.address | 1 == word;
                }
                Some(data) => holder = data,
                None => break,
            }
        }
        false
    }

    /// `None` for a built-in function.
    pub fn script_of(&self, memory: &mut Memory, shared: Object) -> Option<Object> {
        let script = shared.field(memory, self.layout.shared_script)?;
        script.of_kind(&[self.layout.types.script])
    }

    fn script(&mut self, memory: &mut Memory, key: ScriptKey) -> Option<Rc<Script>> {
        if let Some(known) = self.scripts.get(&key) {
            return Some(known.clone());
        }
        let name = key.script.field(memory, SCRIPT_NAME)?.text(memory);
        let line_offset = key.script.integer(memory, SCRIPT_LINE_OFFSET)?;
        let bytes = size_of::<Script>() + name.as_ref().map_or(0, String::len);
        let script = Rc::new(Script {
            name: name.filter(|name| !name.is_empty()).map(Text::from),
            first_lines: RefCell::new(vec![1u32.wrapping_add_signed(line_offset)]),
        });
        self.scripts.insert(key, script.clone(), bytes);
        Some(script)
    }

    fn line(&mut self, memory: &mut Memory, key: ScriptKey, offset: u32) -> Option<u32> {
        let line_key = LineKey {
            script: key,
            offset,
        };
        if let Some(known) = self.lines.get(&line_key) {
            return Some(*known);
        }
        let script = self.script(memory, key)?;
        let source = key
            .script
            .field(memory, SCRIPT_SOURCE)?
            .characters(memory)?;
        let offset = Some(u64::from(offset)).filter(|offset| *offset <= source.count)?;
        let piece = (offset / PIECE) as usize;
        let mut first_lines = script.first_lines.borrow_mut();
        for counted in (first_lines.len() - 1..piece).take(PIECES_PER_TURN) {
            let ends = line_ends(memory, source, counted as u64 * PIECE, PIECE)?;
            let next = first_lines[counted].wrapping_add(ends);
            first_lines.push(next);
            self.piece_bytes += 2 * size_of::<u32>();
        }
        let first = *first_lines.get(piece)?;
        let line = first.wrapping_add(line_ends(
            memory,
            source,
            offset - offset % PIECE,
            offset % PIECE,
        )?);
        self.lines.insert(line_key, line, 0);
        Some(line)
    }

    /// After its variables, a scope has the function's name, a number, and the name that V8 inferred for it.
    fn declaration(&self, memory: &mut Memory, shared: Object) -> Option<Declaration> {
        let scope = shared.field(memory, self.layout.shared_scope)?;
        let scope = scope.of_kind(&[self.layout.types.scope])?;
        let variables = u64::try_from(scope.integer(memory, SCOPE_VARIABLE_COUNT)?).ok()?;
        let variable_names = if variables < MANY_VARIABLES {
            variables
        } else {
            1
        };
        let first = SCOPE_VARIABLE_COUNT + 8;
        let place_bytes = if self.layout.release.has_place_first {
            16
        } else {
            0
        };
        let name_at = first + place_bytes + 8 * (variable_names + variables);
        let inferred_at = name_at + 16;
        let start_at = match scope.integer(memory, inferred_at) {
            _ if self.layout.release.has_place_first => first,
            // The code at the top of a script has no inferred name.
            Some(_) => inferred_at,
            None => inferred_at + 8,
        };
        let start = scope.integer(memory, start_at)?.try_into().ok()?;
        let mut name = |at| {
            scope
                .field(memory, at)?
                .text(memory)
                .filter(|name| !name.is_empty())
        };
        Some(Declaration {
            name: name(name_at).or_else(|| name(inferred_at)),
            start,
        })
    }

    fn function(&mut self, memory: &mut Memory, key: FunctionKey) -> Option<Arc<RuntimeFunction>> {
        match self.functions.get(&key.shared) {
            Some((known, function)) if *known == key => return Some(function.clone()),
            Some(_) => memory.note_reuse(),
            None => {}
        }
        let declaration = self.declaration(memory, key.shared)?;
        let file = self.script(memory, key.script)?.name.clone();
        let first_line = self.line(memory, key.script, declaration.start);
        // Much code is anonymous, and only its place tells it apart.
        let name = declaration.name.unwrap_or_else(|| {
            match (
                file.as_ref().and_then(|file| file.rsplit('/').next()),
                first_line,
            ) {
                (Some(file), Some(line)) => format!("(anonymous) {file}:{line}"),
                _ => "(anonymous)".into(),
            }
        });
        let function = Arc::new(RuntimeFunction {
            language: Language::Node,
            name: label(&name.into()),
            file,
            first_line,
        });
        if first_line.is_some() {
            self.functions
                .insert(key.shared, (key, function.clone()), function.bytes());
        }
        Some(function)
    }

    fn key(&self, memory: &mut Memory, shared: Object) -> Option<FunctionKey> {
        let script = self.script_of(memory, shared)?;
        let script = ScriptKey {
            script,
            id: script.integer(memory, SCRIPT_ID)?,
        };
        Some(FunctionKey {
            script,
            number: shared.word(memory, self.layout.shared_flags)? >> 32,
            shared,
        })
    }

    /// A function at a place in its bytecode, if it has been there before. That takes no read of the bytecode.
    pub fn known_frame(
        &self,
        memory: &mut Memory,
        shared: Object,
        place: BytecodePlace,
    ) -> Option<SourceFrame> {
        if shared.word(memory, FUNCTION_DATA)? != place.bytecode {
            return None;
        }
        let key = self.key(memory, shared)?;
        self.interpreted.get(&(key, place.offset)).cloned()
    }

    /// A function at a place in its bytecode.
    pub fn interpreted_frame(
        &mut self,
        memory: &mut Memory,
        shared: Object,
        place: BytecodePlace,
    ) -> Option<SourceFrame> {
        let bytecode = Object::of(memory, place.bytecode)?;
        let offset = source_offset(memory, &self.layout, bytecode, place.offset);
        let key = self.key(memory, shared)?;
        let frame = self.frame_of(memory, key, offset)?;
        let line_key = offset.map(|offset| LineKey {
            script: key.script,
            offset,
        });
        // Until then, a later sample may find a better line.
        if line_key.is_some_and(|line_key| self.lines.get(&line_key).is_some()) {
            let bytes = frame.function.bytes();
            self.interpreted
                .insert((key, place.offset), frame.clone(), bytes);
        }
        Some(frame)
    }

    /// A function at an offset in its script. Without one, it is at its first line.
    pub fn frame(
        &mut self,
        memory: &mut Memory,
        shared: Object,
        offset: Option<u32>,
    ) -> Option<SourceFrame> {
        let key = self.key(memory, shared)?;
        self.frame_of(memory, key, offset)
    }

    fn frame_of(
        &mut self,
        memory: &mut Memory,
        key: FunctionKey,
        offset: Option<u32>,
    ) -> Option<SourceFrame> {
        let function = self.function(memory, key)?;
        let line = offset.filter(|_| function.first_line.is_some());
        let line = line.and_then(|offset| self.line(memory, key.script, offset));
        Some(SourceFrame {
            line: line.or(function.first_line),
            function,
        })
    }

    pub fn bytes(&self) -> usize {
        self.scripts.bytes()
            + self.functions.bytes()
            + self.lines.bytes()
            + self.interpreted.bytes()
            + self.piece_bytes
    }
}
