package reducer

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func threeBuckets() *readiness {
	return newReadiness([][]int{{4, 3}, {2}, {1, 0}}, []int{2, 2, 1, 0, 0})
}

func launches(s *readiness) (buckets []int) {
	for b, full := s.next(); full; b, full = s.next() {
		buckets = append(buckets, b)
	}
	return buckets
}

func TestScriptedOrders(t *testing.T) {
	for name, script := range map[string]struct {
		order []int
		want  [][]int
	}{
		"as assumed":   {[]int{4, 3, 2, 1, 0}, [][]int{nil, {0}, {1}, nil, {2}}},
		"the opposite": {[]int{0, 1, 2, 3, 4}, [][]int{nil, nil, nil, nil, {0, 1, 2}}},
		"a gap":        {[]int{0, 1, 3, 4, 2}, [][]int{nil, nil, nil, {0}, {1, 2}}},
	} {
		s := threeBuckets()
		for at, i := range script.order {
			require.True(t, s.arrive(i), name)
			assert.Equal(t, script.want[at], launches(s), "%s, arrival %d", name, at)
		}
		assert.Equal(t, script.order, s.arrivals, name)
	}
}

func TestDoubledAndExcusedGradients(t *testing.T) {
	s := threeBuckets()
	assert.True(t, s.arrive(4))
	assert.False(t, s.arrive(4))
	assert.Empty(t, launches(s), "a second arrival must not stand in for another parameter")
	assert.True(t, s.excuse(3))
	assert.False(t, s.arrive(3))
	assert.Equal(t, []int{0}, launches(s))
	assert.Equal(t, []int{0, 1, 2}, s.missing())
	assert.Equal(t, []int{4}, s.arrivals)
}

func TestBucketsLaunchAsSoonAsAllUpToThemAreFull(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		count := 1 + random.IntN(20)
		members, bucketOf := slices.Collect(slices.Chunk(random.Perm(count), 1+random.IntN(4))), make([]int, count)
		for b := range members {
			for _, i := range members[b] {
				bucketOf[i] = b
			}
		}
		s, order, launched := newReadiness(members, bucketOf), random.Perm(count), 0
		for at, i := range order {
			s.arrive(i)
			for _, b := range launches(s) {
				require.Equal(t, launched, b)
				launched++
			}
			firstLacking := len(members)
			for _, later := range order[at+1:] {
				firstLacking = min(firstLacking, bucketOf[later])
			}
			require.Equal(t, firstLacking, launched)
		}
	}
}
