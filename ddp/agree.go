package ddp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/lockstep-go/lockstep/internal/ranks"
	"github.com/lockstep-go/lockstep/pg"
)

// maxDescriptionBytes is room for about half a million parameters.
const maxDescriptionBytes = 64 << 20

// A description is what must be the same on all ranks, or why one rank has no model.
type description struct {
	Failure string
	Facts   []fact
}

// A fact reads "Subject is Value".
type fact struct{ Subject, Value string }

// A summary is a description's hash, its length, and whether it is of a failure.
type summary []byte

const summaryBytes = sha256.Size + 8 + 1

func (s summary) length() uint64 { return binary.LittleEndian.Uint64(s[sha256.Size:]) }
func (s summary) failed() bool   { return s[summaryBytes-1] != 0 }

// agree returns an error on every rank if any has met a failure or if their facts differ. The group stays usable.
func agree(ctx context.Context, g *pg.Group, facts []fact, failure error) error {
	mine, flag := description{Facts: facts}, byte(0)
	if failure != nil {
		mine, flag = description{Failure: failure.Error()}, 1
	}
	encoded, err := json.Marshal(mine)
	if err != nil {
		return err
	}
	hash := sha256.Sum256(encoded)
	own := append(binary.LittleEndian.AppendUint64(hash[:], uint64(len(encoded))), flag)
	all := make([]byte, g.Size()*summaryBytes)
	if err = g.AllGather(ctx, pg.Of(all), pg.Of(own)); err == nil {
		c := comparison{group: g, encoded: encoded}
		for s := range slices.Chunk(all, summaryBytes) {
			c.summaries = append(c.summaries, s)
		}
		err = c.verdict(ctx)
	}
	if failure != nil {
		return failure
	}
	return err
}

type comparison struct {
	group     *pg.Group
	encoded   []byte
	summaries []summary
}

func (c comparison) verdict(ctx context.Context) error {
	if rank := slices.IndexFunc(c.summaries, summary.failed); rank >= 0 {
		theirs, culprits, err := c.fetch(ctx, rank)
		if err != nil {
			return err
		}
		return &pg.Error{
			Class: pg.ErrInvalid, Op: "ddp.New", Ranks: culprits,
			Reason: fmt.Sprintf("it failed on %s: %s", ranks.Name(culprits), theirs.Failure),
		}
	}
	rank := slices.IndexFunc(c.summaries, func(s summary) bool { return !bytes.Equal(s, c.summaries[0]) })
	if rank < 0 {
		return nil
	}
	first, likeFirst, err := c.fetch(ctx, 0)
	if err != nil {
		return err
	}
	other, likeOther, err := c.fetch(ctx, rank)
	if err != nil {
		return err
	}
	a, b := firstDifference(first.Facts, other.Facts)
	if a.Subject != b.Subject {
		b.Value = b.Subject + " is " + b.Value
	}
	return &pg.Error{
		Class: pg.ErrMismatch, Op: "ddp.New", Ranks: likeOther,
		Reason: fmt.Sprintf("%s is %s on %s, but %s on %s", a.Subject, a.Value, ranks.Name(likeFirst), b.Value, ranks.Name(likeOther)),
	}
}

// fetch returns one rank's description, and all the ranks that have the same.
func (c comparison) fetch(ctx context.Context, rank int) (d description, alike []int, err error) {
	length := c.summaries[rank].length()
	if length > maxDescriptionBytes {
		return d, nil, invalidf("the ranks' models differ, and rank %d's takes over %d bytes to describe", rank, maxDescriptionBytes)
	}
	encoded := make([]byte, length)
	copy(encoded, c.encoded)
	if err := c.group.Broadcast(ctx, pg.Of(encoded), rank); err != nil {
		return d, nil, err
	}
	for r, s := range c.summaries {
		if bytes.Equal(s, c.summaries[rank]) {
			alike = append(alike, r)
		}
	}
	err = json.Unmarshal(encoded, &d)
	return d, alike, err
}

func firstDifference(a, b []fact) (fact, fact) {
	for i := range min(len(a), len(b)) {
		if a[i] != b[i] {
			return a[i], b[i]
		}
	}
	const subject = "the number of things to compare"
	return fact{subject, fmt.Sprint(len(a))}, fact{subject, fmt.Sprint(len(b))}
}
