package store

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"time"

	"github.com/gofrs/flock"
)

// The file is a header and then one record for each call that changed something.
//
//	header: fileMagic, 16 random bytes that tell this file from a later one of the same name
//	record: u32 length of the body, u32 CRC of the body, u32 CRC of those 8 bytes, body
//	body:   for each change, its kind in one byte, its key and its value, both as on the wire
const (
	fileMagic       = "lockstep store 1\n"
	fileHeaderBytes = len(fileMagic) + 16
	recordHeadBytes = 12
	maxRecordBytes  = MaxCallBytes + 17*MaxKeysPerCall
)

// File is a store kept in a file, for processes that share a file system with working locks. Make one with [OpenFile].
type File struct {
	local
	path string
	open context.Context // ends at Close
	shut context.CancelFunc

	turn   chan struct{} // guards the rest within this process, as lock does between processes
	lock   *flock.Flock
	header []byte
	table  *table
	read   int64 // how much of the file table reflects
}

// OpenFile opens the store at path, creating it if need be, and a lock file beside it with ".lock" added to the name.
// Only their owner may have access to them. Both stay after Close, so give each job a new path or prefix.
func OpenFile(ctx context.Context, path string) (*File, error) {
	f := &File{path: path, turn: make(chan struct{}, 1), lock: flock.New(path+".lock", flock.SetFlag(os.O_RDWR))}
	f.medium = f
	f.forget()
	for _, name := range []string{path, f.lock.Path()} {
		file, err := openPrivate(name, os.O_CREATE)
		if err != nil {
			return nil, fmt.Errorf("store: %w", err)
		}
		file.Close()
	}
	f.open, f.shut = context.WithCancel(context.Background())
	if err := f.look(ctx, "open", nil, func(*table) {}); err != nil {
		return nil, err
	}
	return f, nil
}

// Close implements [Store].
func (f *File) Close() error {
	f.shut()
	return nil
}

func (f *File) forget() { f.table, f.read = newTable(), int64(fileHeaderBytes) }

func (f *File) await(ctx context.Context, try func(*table) (string, bool)) error {
	for delay := time.Millisecond; ; delay = min(2*delay, 25*time.Millisecond) {
		var blocked bool
		err := f.transact(ctx, func(t *table) error {
			_, blocked = try(t)
			return nil
		})
		if err != nil || !blocked {
			return err
		}
		_ = pause(ctx, delay) // the next transaction reports the context's end
	}
}

func (f *File) transact(ctx context.Context, change func(*table) error) error {
	return whileOpen(ctx, f.open, func(ctx context.Context) error {
		select {
		case f.turn <- struct{}{}:
			defer func() { <-f.turn }()
		case <-ctx.Done():
			return ctx.Err()
		}
		if _, err := f.lock.TryLockContext(ctx, time.Millisecond); err != nil {
			return fmt.Errorf("lock %s: %w", f.lock.Path(), err)
		}
		err := f.update(change)
		return errors.Join(err, f.lock.Unlock())
	})
}

// update opens the file anew each time, since NFS shows a client the others' writes only on opening.
func (f *File) update(change func(*table) error) error {
	file, err := openPrivate(f.path, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := f.catchUp(file); err != nil {
		f.forget()
		return fmt.Errorf("%s: %w", f.path, err)
	}
	if err := change(f.table); err != nil || len(f.table.changes) == 0 {
		return err
	}
	record := encodeRecord(f.table.changes)
	f.table.changes = nil
	_, err = file.WriteAt(record, f.read)
	if err = errors.Join(err, file.Close()); err != nil {
		f.forget() // the table is ahead of the file
		return err
	}
	f.read += int64(len(record))
	return nil
}

func (f *File) checkHeader(file *os.File, size int64) error {
	header := make([]byte, fileHeaderBytes)
	if size == 0 && f.header == nil {
		_, _ = rand.Read(header[copy(header, fileMagic):]) // documented never to fail
		if _, err := file.WriteAt(header, 0); err != nil {
			return errors.Join(err, file.Truncate(0))
		}
	} else if _, err := file.ReadAt(header, 0); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	switch {
	case f.header != nil && (!bytes.Equal(header, f.header) || size < f.read):
		return errors.New("the file was replaced or cut short while in use")
	case !bytes.HasPrefix(header, []byte(fileMagic)):
		return errors.New("the file is not a Lockstep store")
	}
	f.header = header
	return nil
}

// catchUp applies the records that others wrote. It cuts off an unfinished one, whose writer died or ran out of space.
func (f *File) catchUp(file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := f.checkHeader(file, info.Size()); err != nil || info.Size() <= f.read {
		return err
	}
	r := bufio.NewReader(io.NewSectionReader(file, f.read, info.Size()-f.read))
	for f.read < info.Size() {
		body, err := readRecord(r, info.Size()-f.read)
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return file.Truncate(f.read)
		}
		if err == nil {
			err = replay(body, f.table)
		}
		if err != nil {
			return fmt.Errorf("record at byte %d: %w", f.read, err)
		}
		f.read += int64(recordHeadBytes + len(body))
	}
	return nil
}

var errDamaged = errors.New("the file is damaged")

func encodeRecord(changes []change) []byte {
	buffer := bytes.NewBuffer(make([]byte, recordHeadBytes))
	out := encoder{bufio.NewWriter(buffer)}
	for _, c := range changes {
		out.u8(byte(c.kind)).key(c.key).blob(c.value)
	}
	_ = out.Flush() // a bytes.Buffer takes everything
	record := buffer.Bytes()
	binary.LittleEndian.PutUint32(record, uint32(len(record)-recordHeadBytes))
	binary.LittleEndian.PutUint32(record[4:], crc32.ChecksumIEEE(record[recordHeadBytes:]))
	binary.LittleEndian.PutUint32(record[8:], crc32.ChecksumIEEE(record[:8]))
	return record
}

// readRecord returns the body of the record that starts left bytes before the end of the file.
func readRecord(r io.Reader, left int64) ([]byte, error) {
	var head [recordHeadBytes]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return nil, err
	}
	length := int64(binary.LittleEndian.Uint32(head[:]))
	if crc32.ChecksumIEEE(head[:8]) != binary.LittleEndian.Uint32(head[8:]) || length > maxRecordBytes {
		return nil, errDamaged
	}
	if length > left-recordHeadBytes {
		return nil, io.ErrUnexpectedEOF
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	if crc32.ChecksumIEEE(body) != binary.LittleEndian.Uint32(head[4:]) {
		return nil, errDamaged
	}
	return body, nil
}

func replay(body []byte, t *table) error {
	r := bytes.NewReader(body)
	in := decoder{r: r}
	for r.Len() > 0 {
		c := change{changeKind(in.u8()), in.key(), in.blob()}
		if in.err != nil || c.kind < changeSet || c.kind > changePop {
			return errDamaged
		}
		t.apply(c)
	}
	return nil
}
