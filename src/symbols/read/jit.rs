//! Looks addresses up in the files that a JIT writes as it runs.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use super::{Reading, Tables};
use crate::model::text;
use crate::symbols::jitdump::{self, Indexed, JitDumpIndex};
use crate::symbols::lookup::{Function, Loss};
use crate::symbols::perf_map::{self, MapLine, PerfMapIndex};

/// The bookkeeping of a lookup, for each address.
const BYTES_PER_ADDRESS: usize = 48;

impl Reading<'_> {
    pub(super) fn read_perf_map(&mut self, kept: Option<Tables>, file: &File) {
        let mut index = match kept {
            Some(Tables::PerfMap(index)) => index,
            _ => PerfMapIndex::default(),
        };
        let findings = &mut self.result.findings;
        let bookkeeping = findings.offsets.len() * BYTES_PER_ADDRESS;
        if self
            .memory
            .take(perf_map::MAX_INDEX_BYTES + bookkeeping)
            .is_some()
        {
            let mut last: Option<Arc<Function>> = None;
            let found = |at: usize, line: &MapLine| {
                let range = (line.code.start, line.code.end);
                // An older line with the same range can name nothing, so the range tells the line.
                if last.as_ref().is_none_or(|last| last.range != range) {
                    last = self
                        .allowance
                        .function(&text(line.name), range)
                        .map(Arc::new);
                }
                findings.functions[at] = last.clone();
            };
            if index.look_up(file, &findings.offsets, found).is_err() {
                // The file shrank while it was read. It is indexed anew for the next request.
                return;
            }
        } else {
            self.result.losses.push(Loss::LargeTable);
        }
        self.result.tables = Some(Tables::PerfMap(index));
    }

    pub(super) fn read_jit_dump(&mut self, kept: Option<Tables>, file: &File) {
        let mut index = match kept {
            Some(Tables::JitDump(index)) => index,
            _ => JitDumpIndex::default(),
        };
        let findings = &mut self.result.findings;
        let bytes = jitdump::MAX_INDEX_BYTES + findings.offsets.len() * BYTES_PER_ADDRESS;
        if self.memory.take(bytes).is_none() {
            return self.result.losses.push(Loss::LargeTable);
        }
        match index.update(file, self.lookup.until) {
            Ok(Indexed::Whole) => {
                let found = |within: &[usize], code: Range<u64>, name: &[u8]| {
                    let function = self.allowance.function(&text(name), (code.start, code.end));
                    let function = function.filter(|_| !name.is_empty()).map(Arc::new);
                    for at in within {
                        findings.functions[*at] = function.clone();
                    }
                };
                if index.look_up(file, &findings.offsets, found).is_err() {
                    return;
                }
            }
            Ok(Indexed::InPart) => self.result.losses.push(Loss::Deadline),
            Ok(Indexed::Damaged) => self.result.losses.push(Loss::DamagedJitDump),
            // The file shrank while it was read. It is indexed anew for the next request.
            Err(_) => return,
        }
        self.result.tables = Some(Tables::JitDump(index));
    }
}
