// Package hugepage moves large, long-lived arrays to huge pages, which few systems do unasked.
//
// Solvers and reductions stream through more small pages than the processor can keep translations for.
package hugepage

// Size is that of a huge page on x86-64, and on arm64 with 4 KiB pages.
const Size = 2 << 20
