//! Other systems than Linux do not say which pages are a file's, so all stay resident.

use std::ops::Range;

pub(crate) struct Mapped<'a>(std::marker::PhantomData<&'a [u8]>);

impl<'a> Mapped<'a> {
    pub fn new(_: &'a [u8]) -> Option<Self> {
        None
    }

    pub fn release(&self, _: Range<usize>) {}
}
