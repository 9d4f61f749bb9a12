//! A process's memory, with the damage that an input describes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::time::Duration;

use pmuscope::host::Host;
use pmuscope::kernel::{PAGE, Page, ProcessMemory, ProcfsMemory};
use pmuscope::model::Pid;

pub const EDIT_LEN: usize = 13;
/// Pages are told apart by the order in which they are read, since their addresses differ in each run.
const PAGE_NUMBERS: u8 = 32;
/// The number that stands for the copy of the stack.
pub const STACK: u8 = PAGE_NUMBERS;
const MOST_KEPT_PAGES: usize = 20_000;

#[derive(Clone, Copy)]
pub struct Edit {
    pub sample: u8,
    page: u8,
    offset: usize,
    operation: u8,
    operand: u64,
}

impl Edit {
    pub fn parse(bytes: &[u8; EDIT_LEN]) -> Self {
        let [sample, page, low, high, operation, operand @ ..] = *bytes;
        Self {
            sample,
            page: page % (PAGE_NUMBERS + 1),
            offset: u16::from_le_bytes([low, high]).into(),
            operation,
            operand: u64::from_le_bytes(operand),
        }
    }

    /// `address` is that of the bytes.
    fn apply(&self, address: u64, bytes: &mut [u8]) {
        let (words, _) = bytes.as_chunks_mut::<8>();
        let Some(index) = self.offset.checked_rem(words.len()) else {
            return;
        };
        let old = u64::from_le_bytes(words[index]);
        let other = self.operand as usize % words.len();
        let new = match self.operation % 8 {
            0 => self.operand,
            1 => old ^ 1 << (self.operand % 64),
            2 => old ^ (self.operand & 0xff) << (self.operand >> 8 & 0x38),
            3 => old.wrapping_add_signed((self.operand as i8).into()),
            4 => old | u64::from(u32::MAX) << (self.operand & 0x30),
            5 => 0,
            // These two make cycles, and pointers to objects of the wrong type.
            6 => address + 8 * other as u64,
            _ => u64::from_le_bytes(words[other]),
        };
        words[index] = new.to_le_bytes();
    }
}

#[derive(Default)]
struct State {
    edits: Vec<Edit>,
    pages_read: u8,
    /// The processes are stopped, so each page is read from them once.
    pages: HashMap<(Pid, u64), Option<Box<Page>>>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

/// These edits apply to all that is read until the next call.
pub fn begin_sample(edits: impl Iterator<Item = Edit>) {
    STATE.with_borrow_mut(|state| {
        state.edits = edits.collect();
        state.pages_read = 0;
        if state.pages.len() > MOST_KEPT_PAGES {
            state.pages.clear();
        }
    });
}

pub fn damage(page: u8, address: u64, bytes: &mut [u8]) {
    STATE.with_borrow(|state| {
        for edit in state.edits.iter().filter(|edit| edit.page == page) {
            edit.apply(address, bytes);
        }
    });
}

struct DamagedMemory {
    pid: Pid,
    real: ProcfsMemory,
}

pub fn open(host: &Host, pid: Pid) -> io::Result<Box<dyn ProcessMemory>> {
    let real = ProcfsMemory::open(host, pid)?;
    Ok(Box::new(DamagedMemory { pid, real }))
}

impl ProcessMemory for DamagedMemory {
    fn is_resident(&mut self, _address: u64) -> bool {
        true
    }

    fn read_resident(&mut self, address: u64, page: &mut Page) -> Option<()> {
        let number = STATE.with_borrow_mut(|state| {
            let kept = state.pages.entry((self.pid, address)).or_insert_with(|| {
                let mut page = Box::new([0; PAGE]);
                self.real.read_resident(address, &mut page).map(|()| page)
            });
            *page = **kept.as_ref()?;
            state.pages_read = (state.pages_read + 1) % PAGE_NUMBERS;
            Some(state.pages_read)
        })?;
        damage(number, address, page);
        Some(())
    }

    fn fetch(&mut self, _address: u64, _patience: Duration) -> Option<Box<Page>> {
        None
    }

    fn has_ended(&self) -> bool {
        false
    }
}
