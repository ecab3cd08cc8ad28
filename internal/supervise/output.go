package supervise

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

const (
	// longestLine is where a labelled line is broken. It is also what a pipe holds, so writes pass through whole.
	longestLine = 64 << 10
	tailBytes   = 4 << 10
	tailLines   = 20
	// After a rank has ended, only a process that left its group can keep its pipes open. These limit the wait for it.
	drainPause = time.Second
	drainBytes = 1 << 20
)

// A console is where the output of all ranks goes.
type console struct {
	mu             sync.Mutex
	stdout, stderr io.Writer
}

func (c *console) write(to io.Writer, b []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, _ = to.Write(b) // a full disk under the log is no reason to stop the job
}

func (c *console) notef(format string, args ...any) {
	c.write(c.stderr, fmt.Appendf(nil, "lockstep: "+format+"\n", args...))
}

// An output copies one rank's streams to the console, and remembers how they ended.
type output struct {
	readEnds, writeEnds []*os.File
	copying             sync.WaitGroup
	ended               atomic.Bool

	mu   sync.Mutex
	tail []byte
}

func (c *console) attach(cmd *exec.Cmd, label string) (_ *output, err error) {
	o := &output{}
	if cmd.Stdout, err = o.stream(c, c.stdout, label); err == nil {
		cmd.Stderr, err = o.stream(c, c.stderr, label)
	}
	if err != nil {
		o.started()
		o.finish()
		return nil, err
	}
	return o, nil
}

// stream returns what the rank should write to. Unless it is labelled, that is the terminal itself if there is one,
// so that the rank can tell and draw on it.
func (o *output) stream(c *console, to io.Writer, label string) (*os.File, error) {
	if file, ok := to.(*os.File); ok && label == "" && term.IsTerminal(int(file.Fd())) {
		return file, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o.readEnds, o.writeEnds = append(o.readEnds, r), append(o.writeEnds, w)
	o.copying.Go(func() {
		pieces := bufio.NewScanner(&draining{pipe: r, ended: &o.ended, left: drainBytes})
		pieces.Buffer(make([]byte, longestLine), 2*longestLine)
		pieces.Split(splitter(label != ""))
		for pieces.Scan() {
			piece := pieces.Bytes()
			if label == "" {
				o.remember(piece)
				c.write(to, piece)
				continue
			}
			line := fmt.Appendf(nil, "%s%s\n", label, bytes.TrimSuffix(piece, []byte("\n")))
			o.remember(line[len(label):])
			c.write(to, line)
		}
	})
	return w, nil
}

// splitter cuts a stream into lines, or into whatever has arrived.
func splitter(lines bool) bufio.SplitFunc {
	return func(data []byte, atEOF bool) (int, []byte, error) {
		end := len(data)
		if i := bytes.IndexByte(data, '\n'); lines && i >= 0 {
			end = i + 1
		} else if end == 0 || lines && !atEOF && end < longestLine {
			return 0, nil, nil
		}
		return end, data[:end], nil
	}
}

// draining reads a pipe until its end, or until its rank has ended and it is quiet or has given too much.
type draining struct {
	pipe  *os.File
	ended *atomic.Bool
	left  int
}

func (d *draining) Read(b []byte) (int, error) {
	if !d.ended.Load() {
		return d.pipe.Read(b)
	}
	if d.left <= 0 {
		return 0, io.EOF
	}
	_ = d.pipe.SetReadDeadline(time.Now().Add(drainPause)) // where there are no deadlines, nothing escapes either
	n, err := d.pipe.Read(b)
	d.left -= n
	return n, err
}

func (o *output) remember(b []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.tail = append(o.tail, b...)
	o.tail = o.tail[max(0, len(o.tail)-tailBytes):]
}

// started gives up the supervisor's copies of the rank's ends.
func (o *output) started() {
	for _, w := range o.writeEnds {
		w.Close()
	}
}

// finish copies what the rank left in its pipes, and returns its last lines.
func (o *output) finish() string {
	o.ended.Store(true)
	for _, r := range o.readEnds {
		_ = r.SetReadDeadline(time.Now().Add(drainPause)) // for a read that is under way
	}
	o.copying.Wait()
	for _, r := range o.readEnds {
		r.Close()
	}
	lines := strings.Split(strings.TrimRight(string(o.tail), "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-tailLines):], "\n")
}
