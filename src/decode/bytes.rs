//! A cursor over little-endian bytes. Reading past the end gives `None`.

#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn at(bytes: &'a [u8], offset: usize) -> Self {
        Self(bytes.get(offset..).unwrap_or_default())
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn words(&mut self, count: u64) -> Option<Words<'a>> {
        self.take(usize::try_from(count).ok()?.checked_mul(8)?)
            .map(Words::new)
    }

    /// The bytes up to the first zero.
    pub fn c_string(self) -> &'a [u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }
}

/// The value of up to 8 little-endian bytes.
#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let high_first = bytes.iter().rev();
    high_first.fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// 64-bit words at any alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(pub &'a [[u8; 8]]);

impl<'a> Words<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.as_chunks().0)
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<u64> {
        self.0.get(index).copied().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = u64> + 'a {
        self.0.iter().copied().map(u64::from_le_bytes)
    }
}
