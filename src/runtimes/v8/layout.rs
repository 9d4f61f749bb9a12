//! Where V8 keeps what is read. Node exports most of it as `v8dbg_` constants, and the rest is a row for each release.

use crate::runtimes::runtime::Refusal;
use crate::symbols::Exports;

/// What differs between long-term releases and is not exported.
#[derive(Clone, Copy)]
pub struct Release {
    pub node: u32,
    v8: (i32, i32),
    /// A function's place in its source comes before its variables in a `ScopeInfo`, and not after its names.
    pub has_place_first: bool,
    pub code_deoptimization: u64,
    pub code_positions: u64,
    pub bytecode_positions: u64,
    /// An entry of a table of positions has two flags below its offset, where earlier ones have a sign.
    pub has_flags_in_offsets: bool,
    /// It compiles with Maglev by default, and has the recipes that `translations` reads.
    pub has_maglev: bool,
}

const NODE_20: Release = Release {
    node: 20,
    v8: (11, 3),
    has_place_first: false,
    code_deoptimization: 16,
    code_positions: 24,
    bytecode_positions: 32,
    has_flags_in_offsets: false,
    has_maglev: false,
};
const NODE_22: Release = Release {
    node: 22,
    v8: (12, 4),
    code_deoptimization: 8,
    code_positions: 16,
    bytecode_positions: 24,
    ..NODE_20
};
const NODE_24: Release = Release {
    node: 24,
    v8: (13, 6),
    has_place_first: true,
    has_maglev: true,
    ..NODE_22
};
const NODE_26: Release = Release {
    node: 26,
    v8: (14, 6),
    has_flags_in_offsets: true,
    ..NODE_24
};
/// Later releases export it.
const NODE_20_CODE_SIZE: u64 = 56;
const RELEASES: [Release; 4] = [NODE_20, NODE_22, NODE_24, NODE_26];

/// The same in all of them.
pub const MAP_TYPE: u64 = 12;
pub const ARRAY_LENGTH: u64 = 8;
pub const ARRAY_DATA: u64 = 16;
pub const SCRIPT_SOURCE: u64 = 8;
pub const SCRIPT_NAME: u64 = 16;
pub const SCRIPT_LINE_OFFSET: u64 = 24;
pub const SCRIPT_ID: u64 = 64;
pub const SCOPE_VARIABLE_COUNT: u64 = 24;
pub const FUNCTION_DATA: u64 = 8;
pub const STREAM_CODE: u64 = 8;
pub const CODE_STREAM: u64 = 32;
pub const WRAPPED_FUNCTION: u64 = 8;

/// The instance types that objects are checked against.
#[derive(Clone, Copy)]
pub struct Types {
    pub shared_function: u16,
    pub scope: u16,
    pub script: u16,
    pub bytecode: u16,
    pub code: u16,
    pub stream: u16,
    /// Later releases have a second type of each for what only V8 itself may write.
    pub bytes: [u16; 2],
    pub arrays: [u16; 3],
}

/// The indexes of what the data for deoptimizing some code has.
#[derive(Clone, Copy)]
pub struct DeoptimizationData {
    pub literals: u64,
    pub optimization_id: u64,
    pub function: u64,
    pub inlinings: u64,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub release: Release,
    pub types: Types,
    pub function_shared: u64,
    pub shared_scope: u64,
    pub shared_script: u64,
    pub shared_flags: u64,
    pub bytecode_data: u64,
    pub stream_start: u64,
    pub code_size: u64,
    pub deoptimization: DeoptimizationData,
    /// What the frame of a stub has in place of a context.
    pub stub_marker: u64,
    pub bytecode_register: u8,
    pub bytecode_offset_register: u8,
}

pub fn v8_version(exports: &Exports) -> Option<(i32, i32)> {
    let major = exports.get("_ZN2v88internal7Version6major_E")?;
    let minor = exports.get("_ZN2v88internal7Version6minor_E")?;
    Some((major.initial_value, minor.initial_value))
}

pub fn release_of(exports: &Exports) -> Option<Release> {
    let version = v8_version(exports)?;
    RELEASES.into_iter().find(|release| release.v8 == version)
}

impl Layout {
    pub fn new(exports: &Exports) -> Result<Self, Refusal> {
        let release = release_of(exports).ok_or_else(|| {
            Refusal::Unsupported("its V8 is not that of a known long-term release of Node".into())
        })?;
        // The name of a field's constant ends in its C++ type, which changes between releases.
        let constant = |start: &str| {
            let wanted = format!("v8dbg_{start}");
            let matching = exports.iter().filter(|(name, _)| name.starts_with(&wanted));
            let shortest = matching.min_by_key(|(name, _)| (name.len(), *name));
            let value = shortest.and_then(|(_, export)| u16::try_from(export.initial_value).ok());
            value.ok_or_else(|| Refusal::Unsupported(format!("its V8 does not export {wanted}")))
        };
        let offset = |start: &str| constant(start).map(u64::from);
        if offset("TaggedSize")? != 8 {
            return Err(Refusal::Unsupported("its V8 compresses pointers".into()));
        }
        let bytes = constant("type_ByteArray__")?;
        let array = constant("type_FixedArray__")?;
        Ok(Self {
            release,
            types: Types {
                shared_function: constant("type_SharedFunctionInfo__")?,
                scope: constant("type_ScopeInfo__")?,
                script: constant("type_Script__")?,
                bytecode: constant("type_BytecodeArray__")?,
                code: constant("type_Code__")?,
                stream: constant("type_InstructionStream__")?,
                bytes: [bytes, constant("type_TrustedByteArray__").unwrap_or(bytes)],
                arrays: [
                    array,
                    constant("type_TrustedFixedArray__").unwrap_or(array),
                    constant("type_ProtectedFixedArray__").unwrap_or(array),
                ],
            },
            function_shared: offset("class_JSFunction__shared__")?,
            shared_scope: offset("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_script: offset("class_SharedFunctionInfo__script_")?,
            shared_flags: offset("class_SharedFunctionInfo__flags__")?,
            bytecode_data: offset("class_BytecodeArray__data__")?,
            stream_start: offset("class_InstructionStream__instruction_start__")?,
            code_size: offset("class_Code__instruction_size__").unwrap_or(NODE_20_CODE_SIZE),
            deoptimization: DeoptimizationData {
                literals: offset("DeoptimizationDataLiteralArrayIndex")?,
                optimization_id: offset("DeoptimizationDataOptimizationIdIndex")?,
                function: offset("DeoptimizationDataSharedFunctionInfoIndex")
                    .or_else(|_| offset("DeoptimizationDataWrappedSharedFunctionInfoIndex"))?,
                inlinings: offset("DeoptimizationDataInliningPositionsIndex")?,
            },
            stub_marker: 2 * offset("frametype_StubFrame")?,
            bytecode_register: constant("InterpreterBytecodeArrayRegister")? as u8,
            bytecode_offset_register: constant("InterpreterBytecodeOffsetRegister")? as u8,
        })
    }
}
