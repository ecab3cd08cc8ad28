package checkpoint

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

const (
	namePrefix    = "step-"
	nameSuffix    = ".safetensors"
	partialSuffix = ".partial"
	chunkBytes    = 8 << 20
)

// A pulse is called as work on a file advances. Its error ends the work.
type pulse func() error

// A pacedFile gives a pulse for each chunk that it moves.
type pacedFile struct {
	file  *os.File
	pulse pulse
}

func (f pacedFile) Write(b []byte) (int, error) {
	return f.inChunks(b, func(chunk []byte, _ int) (int, error) { return f.file.Write(chunk) })
}

func (f pacedFile) ReadAt(b []byte, offset int64) (int, error) {
	return f.inChunks(b, func(chunk []byte, done int) (int, error) { return f.file.ReadAt(chunk, offset+int64(done)) })
}

func (f pacedFile) inChunks(b []byte, move func(chunk []byte, done int) (int, error)) (done int, _ error) {
	for chunk := range slices.Chunk(b, chunkBytes) {
		if err := f.pulse(); err != nil {
			return done, err
		}
		n, err := move(chunk, done)
		if done += n; err != nil {
			return done, err
		}
	}
	return done, nil
}

// writeFile replaces path in one step, once the new contents are on the disk.
func writeFile(path string, tensors []tensor, p pulse) error {
	dir := filepath.Dir(path)
	if err := prepareFolder(dir, filepath.Base(path)+"."); err != nil {
		return err
	}
	file, err := createPartial(path)
	if err != nil {
		return err
	}
	if err = encode(pacedFile{file, p}, tensors); err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		os.Remove(file.Name()) // or else the next save does
		return err
	}
	return syncFolder(dir)
}

// createPartial makes a file of its own for each writer, since a rank 0 that was given up for lost may yet wake.
func createPartial(path string) (*os.File, error) {
	name := "." + filepath.Base(path) + "." + rand.Text() + partialSuffix
	return os.OpenFile(filepath.Join(filepath.Dir(path), name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
}

// prepareFolder makes dir, and removes what killed writers left there of files whose names start with prefix.
func prepareFolder(dir, prefix string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return makeFolder(dir)
	}
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), "."+prefix) && strings.HasSuffix(e.Name(), partialSuffix) {
			err = errors.Join(err, remove(filepath.Join(dir, e.Name())))
		}
	}
	return err
}

// makeFolder is a durable os.MkdirAll.
func makeFolder(dir string) error {
	parent := filepath.Dir(filepath.Clean(dir))
	if _, err := os.Stat(parent); errors.Is(err, fs.ErrNotExist) && parent != dir {
		if err := makeFolder(parent); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	return syncFolder(parent)
}

func syncFolder(dir string) error {
	if runtime.GOOS == "windows" { // where a folder cannot be synced
		return nil
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// readFile calls read with the tensors of a file, or of a folder's newest checkpoint. Its errors name the file.
func readFile(path string, p pulse, read func(pacedFile, []stored) error) error {
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		if path, err = folder(path).newest(); err == nil {
			info, err = os.Stat(path)
		}
	}
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() { // opening a pipe would wait for ever
		return invalidf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err = file.Stat(); err != nil { // a save may have replaced it since
		return err
	}
	paced := pacedFile{file, p}
	all, err := decodeHeader(paced, info.Size())
	if err == nil {
		err = read(paced, all)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", path, err)
	}
	return nil
}

// A folder holds the checkpoints of one run, named by their steps.
type folder string

func (f folder) path(step int64) string {
	return filepath.Join(string(f), fmt.Sprintf("%s%09d%s", namePrefix, step, nameSuffix))
}

// steps lists the checkpoints, oldest first.
func (f folder) steps() (steps []int64, _ error) {
	entries, err := os.ReadDir(string(f))
	for _, e := range entries {
		step, _ := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(e.Name(), namePrefix), nameSuffix), 10, 64)
		if step >= 0 && filepath.Base(f.path(step)) == e.Name() {
			steps = append(steps, step)
		}
	}
	slices.Sort(steps)
	return steps, err
}

func (f folder) newest() (string, error) {
	steps, err := f.steps()
	switch {
	case err != nil:
		return "", err
	case len(steps) == 0:
		return "", errorf(fs.ErrNotExist, "%s holds no checkpoint", f)
	}
	return f.path(steps[len(steps)-1]), nil
}

// open lists the checkpoints, and finds out now, not hours later, whether one can be added.
func (f folder) open() ([]int64, error) {
	if err := prepareFolder(string(f), namePrefix); err != nil {
		return nil, err
	}
	trial, err := createPartial(f.path(0))
	if err != nil {
		return nil, err
	}
	if err := errors.Join(trial.Close(), remove(trial.Name())); err != nil {
		return nil, err
	}
	return f.steps()
}

// add saves a checkpoint, and only then removes all but the newest few.
func (f folder) add(step int64, keep int, tensors []tensor, p pulse) error {
	if err := prepareFolder(string(f), namePrefix); err != nil {
		return err
	}
	older, err := f.steps()
	if err != nil {
		return err
	}
	if len(older) > 0 && slices.Max(older) > step {
		return invalidf("a later checkpoint, %s, would be resumed in its place; does another job use the folder?", f.path(slices.Max(older)))
	}
	if err := writeFile(f.path(step), tensors, p); err != nil {
		return err
	}
	older = slices.DeleteFunc(older, func(s int64) bool { return s == step })
	for _, s := range older[:max(len(older)-(keep-1), 0)] {
		err = errors.Join(err, remove(f.path(s)))
	}
	return err
}
