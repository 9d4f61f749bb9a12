//! The source line of each part of a function's bytecode.

/// Each runtime's own table is read up to this size. The code past it has the last line.
pub const MAX_TABLE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    start: u32,
    /// 0 for code without a line.
    line: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct LineTable(Vec<Entry>);

impl LineTable {
    /// Says that the code from `start` on is of this line. Starts come in order, and others are left out.
    pub fn add(&mut self, start: i64, line: Option<i64>) {
        let Ok(start) = u32::try_from(start) else {
            return;
        };
        let line = line.and_then(|line| line.try_into().ok()).unwrap_or(0);
        let last = self.0.last();
        if last.is_none_or(|last| last.start <= start && last.line != line) {
            self.0.push(Entry { start, line });
        }
    }

    pub fn line_at(&self, offset: u64) -> Option<u32> {
        let later = self.0.partition_point(|one| u64::from(one.start) <= offset);
        Some(self.0[..later].last()?.line).filter(|line| *line != 0)
    }

    pub fn first_line(&self) -> Option<u32> {
        let lines = self.0.iter().map(|entry| entry.line);
        lines.filter(|line| *line != 0).min()
    }

    pub fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Entry>()
    }
}
