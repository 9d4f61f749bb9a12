//! The records in a range of a perf.data file, with those that `perf record -z` has compressed in their places.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use zstd::stream::raw::{Decoder, Operation};
use zstd::zstd_safe::DParameter;

use crate::decode::Reader;
use crate::decode::perf_file::{self, kind};
use crate::decode::record::{self, HEADER_LEN};

/// No record type is this large, so one that is marks damage.
const RECORD_TYPES: Range<u32> = 1..128;
const READ_BUFFER: usize = 32 << 10;
/// Room for the longest record, after most of one that is not yet whole.
const UNPACKED_BUFFER: usize = 2 << 16;
/// That of zstd's highest level, 128 MiB.
const MAX_WINDOW_LOG: u32 = 27;

/// One record of the file.
pub struct FileRecord<'a> {
    pub kind: u32,
    pub bytes: &'a [u8],
    /// The place of the data that follows some of perf's own records.
    pub payload: Range<u64>,
}

/// The type and the size of a record, if they can be true.
fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    record::header(bytes).filter(|(kind, size)| RECORD_TYPES.contains(kind) && *size >= HEADER_LEN)
}

/// All compressed records of a file are one stream, and a record in it may span several of them.
struct Unpacker {
    decoder: Decoder<'static>,
    packed: Vec<u8>,
    packed_start: usize,
    unpacked: Vec<u8>,
    /// The part of `unpacked` that is yet to be handed out.
    waiting: Range<usize>,
}

struct Damaged;

impl Unpacker {
    fn new() -> Option<Self> {
        let mut decoder = Decoder::new().ok()?;
        let window = DParameter::WindowLogMax(MAX_WINDOW_LOG);
        decoder.set_parameter(window).ok()?;
        Some(Self {
            decoder,
            packed: Vec::new(),
            packed_start: 0,
            unpacked: vec![0; UNPACKED_BUFFER],
            waiting: 0..0,
        })
    }

    /// Takes in a compressed record. The newer type says how much of it is padding.
    fn feed(&mut self, record_kind: u32, record: &[u8]) -> Option<()> {
        let mut body = Reader::at(record, HEADER_LEN);
        let len = match record_kind {
            kind::COMPRESSED2 => usize::try_from(body.u64()?).ok()?,
            _ => body.0.len(),
        };
        self.packed = body.take(len)?.to_vec();
        self.packed_start = 0;
        Some(())
    }

    /// The type of the next whole record, and its place in `unpacked`. `None` once more must be fed.
    fn next(&mut self) -> Result<Option<(u32, Range<usize>)>, Damaged> {
        loop {
            if self.waiting.len() >= HEADER_LEN {
                let start = self.waiting.start;
                let (kind, size) = header(&self.unpacked[start..]).ok_or(Damaged)?;
                if size <= self.waiting.len() {
                    self.waiting.start += size;
                    return Ok(Some((kind, start..start + size)));
                }
            }
            self.unpacked.copy_within(self.waiting.clone(), 0);
            self.waiting = 0..self.waiting.len();
            let input = &self.packed[self.packed_start..];
            let output = &mut self.unpacked[self.waiting.end..];
            let progress = self.decoder.run_on_buffers(input, output);
            let progress = progress.map_err(|_| Damaged)?;
            self.packed_start += progress.bytes_read;
            self.waiting.end += progress.bytes_written;
            if progress.bytes_written == 0 && self.packed_start == self.packed.len() {
                return Ok(None);
            }
        }
    }
}

/// It moves the file's position, so a file has one at a time.
pub struct Records<'a> {
    reader: BufReader<&'a File>,
    /// What is left to read.
    range: Range<u64>,
    buffer: Vec<u8>,
    unpacker: Option<Unpacker>,
    /// Whether the unpacker may have more records without being fed.
    is_unpacking: bool,
    /// The offset at which damage has ended the records.
    pub damage: Option<u64>,
}

impl<'a> Records<'a> {
    pub fn new(mut file: &'a File, range: Range<u64>) -> Self {
        let damage = file.seek(SeekFrom::Start(range.start)).err();
        Self {
            reader: BufReader::with_capacity(READ_BUFFER, file),
            damage: damage.map(|_| range.start),
            range,
            buffer: Vec::new(),
            unpacker: None,
            is_unpacking: false,
        }
    }

    pub fn of_whole(file: &'a File) -> Self {
        Self::new(
            file,
            0..file.metadata().map_or(0, |metadata| metadata.len()),
        )
    }

    /// Reads the file's next record into the buffer, and returns its type and the place of its payload.
    fn read(&mut self) -> Option<(u32, Range<u64>)> {
        self.buffer.resize(HEADER_LEN, 0);
        self.reader.read_exact(&mut self.buffer).ok()?;
        let (kind, size) = header(&self.buffer)?;
        self.buffer.resize(size, 0);
        self.reader
            .read_exact(&mut self.buffer[HEADER_LEN..])
            .ok()?;
        let payload_start = self.range.start + size as u64;
        let payload_len = perf_file::payload_len(&self.buffer)?;
        let present = payload_len.min(self.range.end.saturating_sub(payload_start));
        // What there is of a payload that is cut is still handed over.
        if present < payload_len || self.reader.seek_relative(present as i64).is_err() {
            self.damage = Some(self.range.start);
        }
        self.range.start = payload_start + present;
        Some((kind, payload_start..self.range.start))
    }

    fn start_unpacking(&mut self, record_kind: u32) -> Option<()> {
        if self.unpacker.is_none() {
            self.unpacker = Unpacker::new();
        }
        self.unpacker.as_mut()?.feed(record_kind, &self.buffer)?;
        self.is_unpacking = true;
        Some(())
    }

    pub fn next(&mut self) -> Option<FileRecord<'_>> {
        while self.damage.is_none() {
            let offset = self.range.start;
            if self.is_unpacking {
                match self.unpacker.as_mut()?.next() {
                    Ok(Some((kind, place))) => {
                        return Some(FileRecord {
                            kind,
                            bytes: &self.unpacker.as_ref()?.unpacked[place],
                            payload: offset..offset,
                        });
                    }
                    Ok(None) => self.is_unpacking = false,
                    Err(Damaged) => self.damage = Some(offset - self.buffer.len() as u64),
                }
                continue;
            }
            if offset >= self.range.end {
                break;
            }
            match self.read() {
                Some((kind @ (kind::COMPRESSED | kind::COMPRESSED2), _)) => {
                    if self.start_unpacking(kind).is_none() {
                        self.damage = Some(offset);
                    }
                }
                Some((kind, payload)) => {
                    return Some(FileRecord {
                        kind,
                        bytes: &self.buffer,
                        payload,
                    });
                }
                None => self.damage = Some(offset),
            }
        }
        None
    }
}
