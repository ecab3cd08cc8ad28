package shm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-go/lockstep/internal/peertest"
	"github.com/lockstep-go/lockstep/pg"
	"github.com/lockstep-go/lockstep/pg/pgtest"
	"github.com/lockstep-go/lockstep/pg/shm"
	"github.com/lockstep-go/lockstep/pg/store"
)

// TestMain doubles as a rank, when its arguments are "rank", a job, the store's address, the rank and the size.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != "rank" {
		m.Run()
	} else if err := serve(os.Args[2], os.Args[3], os.Args[4], os.Args[5]); err != nil {
		log.Fatal(err)
	}
}

func serve(job, address, rank, size string) (err error) {
	ctx := context.Background()
	c := pg.Config{Backend: shm.Connector{}, Timeout: 2 * time.Minute}
	c.Rank, _ = strconv.Atoi(rank)
	c.Size, _ = strconv.Atoi(size)
	if c.Store, err = store.Dial(ctx, address, store.TCPConfig{}); err != nil {
		return err
	}
	g, err := pg.New(ctx, c)
	if err != nil {
		return err
	}
	switch job {
	case "suite":
		err = pgtest.CheckGroup(ctx, g, pgtest.Options{})
	case "400 MB":
		err = reduceLarge(ctx, g, 50_000_000)
	case "2 GiB":
		err = reduceLarge(ctx, g, 1<<28+1<<10)
	}
	if err != nil {
		g.Abort(err)
	}
	return errors.Join(err, g.Close())
}

// reduceLarge sums count numbers on two ranks: in place, and then staged because the ranks' segments differ.
func reduceLarge(ctx context.Context, g *pg.Group, count int) error {
	first, err := g.Alloc(ctx, pg.Float64, count)
	if err != nil {
		return err
	}
	second, err := g.Alloc(ctx, pg.Float64, count)
	if err != nil {
		return err
	}
	for _, b := range []pg.Buffer{first, []pg.Buffer{first, second}[g.Rank()]} {
		const stride = 509
		data, _ := pg.View[float64](b)
		for i := count - 1; i >= 0; i -= stride {
			data[i] = float64(i * (g.Rank() + 1))
		}
		if err := g.AllReduce(ctx, b, pg.Sum); err != nil {
			return err
		}
		for i := count - 1; i >= 0; i -= stride {
			if data[i] != float64(3*i) {
				return fmt.Errorf("element %d is %v", i, data[i])
			}
		}
	}
	return nil
}

// onProcesses runs a job, with each rank's command line after wrapper.
func onProcesses(t *testing.T, job string, size int, wrapper ...string) {
	if os.Getenv("LOCKSTEP_PEERS") == "" {
		peertest.Missing(t, "it takes gigabytes of memory, so it runs only with the peers: set LOCKSTEP_PEERS")
	}
	server, err := store.Listen("127.0.0.1:0", store.TCPConfig{})
	require.NoError(t, err)
	defer server.Close()
	var ranks errgroup.Group
	for rank := range size {
		command := slices.Concat(wrapper, []string{os.Args[0], "rank", job, server.Addr().String(), strconv.Itoa(rank), strconv.Itoa(size)})
		ranks.Go(func() error {
			if output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); err != nil {
				return fmt.Errorf("rank %d: %w\n%s", rank, err, output)
			}
			return nil
		})
	}
	assert.NoError(t, ranks.Wait())
}

func TestSixtyFourProcesses(t *testing.T) { onProcesses(t, "suite", 64) }

func TestBuffersOverTwoGiB(t *testing.T) { onProcesses(t, "2 GiB", 2) }

func TestSmallDevShmDoesNotMatter(t *testing.T) {
	wrapper := []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"`, "sh"}
	if output, err := exec.Command(wrapper[0], append(wrapper[1:], "true")...).CombinedOutput(); err != nil {
		peertest.Missing(t, fmt.Sprintf("it needs a mount namespace: %v: %s", err, output))
	}
	onProcesses(t, "400 MB", 2, wrapper...)
}
