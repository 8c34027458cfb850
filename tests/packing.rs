//! Packers read a panel's rows side by side. That must give the records of one row at a time.

#[expect(dead_code, reason = "only the benchmark needs the size of a case")]
#[path = "../benches/packing/cases.rs"]
mod cases;

use std::ops::Range;
use std::sync::Mutex;

use cases::{Case, Cases};
use nibblesmith::formats::{Awq, F32, Grouped, Iq2Xxs, Q4_0};
use nibblesmith::gpu::Target;
use nibblesmith::internal::gpu::{GpuKernel, matmul_of, pack_opened};
use nibblesmith::internal::{BlockFormat, PanelRecords, Records};
use nibblesmith::{Result, Scheme, bf16};
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

/// Its scale takes a calculation, and part of that is the row's.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 12, value = r * d * (q[i] - 16))]
#[row(r: bf16)]
#[unpack(q: [u5; 12] = |i| bits(qs, 5 * i))]
#[repr(C)]
struct RowScale {
    d: bf16,
    qs: [u8; 8],
}

/// A whole panel, then rows that are part of two, with the blocks out of order.
fn compare(case: Case) -> Result<()> {
    let (records, name) = ((case.open)()?, case.name);
    let (numerics, n) = (records.numerics(), records.matrix.n);
    let (layout, blocks) =
        (RecordLayout::new(numerics), records.matrix.places(numerics) / numerics.block);
    let looked_up = if numerics.decoding.is_stored() { 0 } else { numerics.block / QUAD };
    // A packer of wide numerics has no room for indices, and needs every code.
    for (layout, skipped) in [(layout, looked_up), (RecordLayout::new(&numerics.wide()), 0)] {
        let (mut panel, compared) = (PanelRecords::new(&layout)?, skipped..layout.words);
        for (first, rows) in [(0, PANEL), (n - 11, 11), (1, PANEL)] {
            for block in [0, 1, blocks - 1, blocks / 2] {
                let mut single = layout.storage();
                (0..rows).for_each(|lane| records.read(first + lane, block, lane, &mut single));
                records.read_rows(first, rows, block, &mut panel)?;
                let (side_by_side, single) =
                    (&panel.words()[compared.clone()], &single[compared.clone()]);
                assert_eq!(side_by_side, single, "{name}: row {first}, block {block}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_panel_has_the_records_of_its_rows() -> Result<()> {
    let mut cases = Cases { shape: [21, 768], filter: "", visit: &mut compare };
    cases.block_schemes()?;
    cases.blocks::<RowScale>()?;
    cases.tensor_schemes()?;
    // Rows that end within a record, a word or a group.
    cases.shape = [24, 1003];
    cases.blocks::<F32>()?;
    cases.tensors("", Grouped { width: 7, group: 40, ..Default::default() })?;
    cases.tensors("", Awq { group: 40, ..Default::default() })
}

#[test]
fn a_stream_fetches_each_row_once_and_packs_the_same_bytes() -> Result<()> {
    let for_a_gpu = |records: &Records| {
        let signature = Signature::new(records.numerics().clone(), Mode::F32).unwrap();
        // SAFETY: it renders nothing, so nothing runs.
        let kernel = unsafe { GpuKernel::rendered(&signature, Default::default(), |_, _| None) };
        pack_opened(&matmul_of(kernel, &Target::cuda(), &records.matrix)?, records)
    };
    for (format, shape @ [n, _], least_fetches) in [
        (BlockFormat::of::<Q4_0>(), [37, 96], 1),
        (BlockFormat::of::<Iq2Xxs>(), [17, 768], 1),
        (BlockFormat::of::<RowScale>(), [33, 36], 1),
        (BlockFormat::of::<F32>(), [150, 1001], 2),
    ] {
        let mut bytes = vec![0; format.bytes(shape)?];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        let (row_bytes, fetched) = (bytes.len() / n, Mutex::new(Vec::new()));
        let fetch = |rows: Range<usize>, out: &mut [u8]| {
            out.copy_from_slice(&bytes[rows.start * row_bytes..rows.end * row_bytes]);
            fetched.lock().unwrap().push(rows);
        };
        let (stream, whole) = (format.stream(shape, &fetch)?, format.records(&bytes, shape)?);
        assert!(for_a_gpu(&stream)? == for_a_gpu(&whole)?, "{}", format.name);

        let mut fetched = fetched.lock().unwrap().clone();
        fetched.sort_by_key(|rows| rows.start);
        assert!(fetched.len() >= least_fetches && fetched.into_iter().flatten().eq(0..n));
        compare(Case {
            name: format.name,
            bytes: bytes.len(),
            open: &|| format.stream(shape, &fetch),
        })?;
    }
    Ok(())
}
