// Package mnist reads Fashion-MNIST and MNIST for the examples, and embeds a sample of the former (see sample/LICENSE).
package mnist

import (
	"bufio"
	"compress/gzip"
	"embed"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The shape of the data.
const (
	Side    = 28
	Pixels  = Side * Side
	Classes = 10
)

// DirUsage describes a flag that names the folder for Load.
const DirUsage = "a folder with the four files of Fashion-MNIST or MNIST (default: an embedded sample)"

const maxImages = 1_000_000

//go:embed sample/*.gz
var sample embed.FS

// A Set is labelled images.
type Set struct {
	pixels, labels []byte
}

// Len returns the number of images.
func (s Set) Len() int { return len(s.labels) }

// Label returns an image's class.
func (s Set) Label(index int) int { return int(s.labels[index]) }

// Image writes an image's pixels to the start of dst, scaled to lie around zero.
func (s Set) Image(dst []float32, index int) {
	for i, pixel := range s.pixels[index*Pixels:][:Pixels] {
		dst[i] = (float32(pixel) - 73) * (1.0 / 90) // Fashion-MNIST's mean and deviation
	}
}

// Load reads the four IDX files, gzipped or not, from dir, or the embedded sample if dir is empty.
func Load(dir string) (train, test Set, err error) {
	from := folder{os.DirFS(dir), dir}
	if dir == "" {
		from.FS, _ = fs.Sub(sample, "sample") // fails only on a malformed name
	}
	if train, err = from.set("train"); err == nil {
		test, err = from.set("t10k")
	}
	return train, test, err
}

type folder struct {
	fs.FS
	name string
}

func (f folder) set(prefix string) (s Set, err error) {
	images, labels := prefix+"-images-idx3-ubyte", prefix+"-labels-idx1-ubyte"
	if s.pixels, images, err = f.read(images, Side, Side); err != nil {
		return s, err
	}
	if s.labels, labels, err = f.read(labels); err != nil {
		return s, err
	}
	if len(s.pixels) != s.Len()*Pixels {
		return s, fmt.Errorf("%s has %d images, but %s has %d labels", images, len(s.pixels)/Pixels, labels, s.Len())
	}
	if highest := slices.Max(s.labels); highest >= Classes {
		return s, fmt.Errorf("%s is damaged: it has label %d, but there are %d classes", labels, highest, Classes)
	}
	return s, nil
}

// read returns the items, each of the given shape, in one IDX file, and the file's path.
func (f folder) read(name string, shape ...uint32) (data []byte, path string, err error) {
	// MNIST's archives unpack to the last spelling with tools that use the name stored in them,
	// and some tools unpack each into a folder that has the second.
	for _, spelling := range []string{name + ".gz", name, strings.Replace(name, "-idx", ".idx", 1)} {
		path = filepath.Join(f.name, spelling)
		if info, err := fs.Stat(f.FS, spelling); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
			continue
		}
		file, err := f.Open(spelling)
		if err != nil {
			return nil, path, fmt.Errorf("%s: %w", path, err)
		}
		defer file.Close()
		if data, err = decode(bufio.NewReader(file), shape); err != nil {
			err = fmt.Errorf("%s is damaged: %w", path, err)
		}
		return data, path, err
	}
	return nil, path, fmt.Errorf("%s is missing, with or without .gz", filepath.Join(f.name, name))
}

func decode(file *bufio.Reader, shape []uint32) (_ []byte, err error) {
	var r io.Reader = file
	if magic, _ := file.Peek(2); string(magic) == "\x1f\x8b" {
		if r, err = gzip.NewReader(file); err != nil {
			return nil, err
		}
	}
	header := make([]uint32, 2+len(shape))
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, fmt.Errorf("reading its header: %w", err)
	}
	const unsignedBytes = 0x800
	if header[0] != unsignedBytes+1+uint32(len(shape)) || !slices.Equal(header[2:], shape) {
		return nil, fmt.Errorf("its header %#x is not that of an IDX file of bytes with items of shape %v", header, shape)
	}
	if header[1] < 1 || header[1] > maxImages {
		return nil, fmt.Errorf("it claims %d items, outside 1 to %d", header[1], maxImages)
	}
	size := int(header[1])
	for _, length := range shape {
		size *= int(length)
	}
	// Reading past the expected end makes gzip check its sum.
	data, err := io.ReadAll(io.LimitReader(r, int64(size)+1))
	if err == nil && len(data) != size {
		err = fmt.Errorf("its length does not fit the %d items that it claims", header[1])
	}
	return data, err
}
