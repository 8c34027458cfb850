//! Writes records as the blocks of panels.

use half::bf16;
use nibblesmith_dsl::cpu::panel::{Coding, PanelField, PanelLayout, Source};
use nibblesmith_dsl::ir::numerics::{FloatFormat, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, Words};

use super::codebooks::add_index;
use crate::Result;
use crate::scheme::codebooks::CodeLookups;
use crate::scheme::moves::Moves;
use crate::scheme::packing::{ReadRows, count_steps, for_each_panel, narrow_to_f16};
use crate::scheme::states::StateLines;
use crate::sys::plain::cast_mut;

/// What writing a block needs of the layout, worked out once: blocks can be tiny.
pub(super) struct Writer<'a> {
    layout: &'a PanelLayout,
    /// Each field, with the number and the size of its containers.
    fields: Vec<(PanelField, usize, usize)>,
    /// From a record to a word for each container of each field.
    containers: Moves,
    /// For the codebooks whose entries are stored in place of their indices.
    lookups: CodeLookups,
    /// From a record to the lines of codes.
    codes: Moves,
    /// Or to the lines of states that they are computed from.
    states: Option<StateLines<'a>>,
}

impl<'a> Writer<'a> {
    pub fn new(layout: &'a PanelLayout) -> Self {
        let firsts = |field: PanelField| {
            (0..field.count).step_by(field.per_container()).map(move |first| (field, first))
        };
        let mut containers = Moves::default();
        for (container, (field, first)) in layout.fields().flat_map(firsts).enumerate() {
            containers.target(container, 0);
            for value in first..field.count.min(first + field.per_container()) {
                let to = ((value - first) * field.bits) as u32;
                if field.part.first < layout.record.words {
                    containers.add_bits(field.part.first + value, 0, to, field.bits as u32);
                } else {
                    add_index(&layout.lookups, &field, value, to, &mut containers);
                }
            }
        }

        let (mut codes, mut stored_bits) = (Moves::default(), 0);
        for step in 0..layout.record.numerics().block / layout.step {
            for line in 0..layout.step_lines {
                codes.target(step * layout.step_lines + line, 0);
                for (quad, slices) in (step * layout.step / QUAD..).zip(&layout.quads) {
                    for slice in slices.iter().filter(|slice| slice.source == Source::Line(line)) {
                        codes.add(quad, slice.code_bit, slice.stored_bit, slice.store(u32::MAX));
                        stored_bits |= slice.load(u32::MAX);
                    }
                }
            }
        }
        let fields = layout
            .fields()
            .map(|field| (field, field.containers(), field.container_bytes()))
            .collect();
        let lookups = CodeLookups::new(&layout.record, stored_bits);
        Self { layout, fields, containers, lookups, codes, states: StateLines::new(&layout.record) }
    }

    /// Writes `n` rows of `blocks` blocks. `data` starts on a cache line.
    pub fn write_all(
        &self,
        [n, blocks]: [usize; 2],
        read: ReadRows,
        data: &mut [u8],
    ) -> Result<()> {
        let layout = self.layout;
        let room = (&layout.record, self.fields.iter().map(|(_, containers, _)| containers).sum());
        for_each_panel(
            data,
            layout.bytes_of(blocks),
            room,
            &|panel, mut out, records, containers| {
                let mut take =
                    |bytes| out.split_off_mut(..bytes).expect("the blocks make up the panel");
                let (first, mut next_fields) = (panel * PANEL, 0);
                for block in 0..blocks {
                    read(first, PANEL.min(n - first), block, records)?;
                    records.look_up(&self.lookups)?;
                    let words = records.words();
                    if block == next_fields {
                        self.write_fields(words, containers, take(layout.codes_at));
                        next_fields += layout.repeat;
                    }
                    let lines = cast_mut(take(layout.code_bytes())).as_chunks_mut().0;
                    match &self.states {
                        Some(states) => states.write(words, lines)?,
                        None => self.codes.write(words, lines),
                    }
                }
                Ok(())
            },
        )
    }

    fn write_fields(&self, words: &mut [Words], containers: &mut [Words], out: &mut [u8]) {
        self.fields.iter().for_each(|(field, ..)| encode(field, words));
        self.containers.write(words, containers);
        let mut containers = &*containers;
        for (field, count, bytes) in &self.fields {
            let own = containers.split_off(..*count).expect("each field has its own");
            let out = &mut out[field.at..];
            match bytes {
                1 => write(own, out, |container| [container as u8]),
                2 => write(own, out, |container| (container as u16).to_ne_bytes()),
                _ => write(own, out, u32::to_ne_bytes),
            }
        }
    }
}

/// Leaves what is stored of each of the field's words in its low bits.
fn encode(field: &PanelField, words: &mut [Words]) {
    let own = field.part.first..field.part.first + field.count;
    match field.coding {
        Coding::Steps(small) => {
            let above_least = |word: u32| (word as i32).saturating_sub(small.min).max(0) as u32;
            count_steps(&mut words[own], small.step, above_least);
        }
        Coding::Narrowed(FloatFormat::F16) => narrow_to_f16(&mut words[own]),
        Coding::Narrowed(FloatFormat::Bf16) => {
            for word in words[own].as_flattened_mut() {
                *word = bf16::from_f32(f32::from_bits(*word)).to_bits().into();
            }
        }
        _ => {}
    }
}

fn write<const BYTES: usize>(
    containers: &[Words],
    out: &mut [u8],
    bytes: impl Fn(u32) -> [u8; BYTES],
) {
    for (out, containers) in out.as_chunks_mut().0.as_chunks_mut().0.iter_mut().zip(containers) {
        *out = containers.map(&bytes);
    }
}
